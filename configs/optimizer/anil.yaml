# @package _global_
# Raghu et al. 2020: MAML whose inner steps change only the last layer.
defaults:
  - maml
  - _self_

optimizer:
  name: anil
  kind: grouped
  rules:
    head.*: {name: sgd, lr: 1.0}
