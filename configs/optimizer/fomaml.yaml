# @package _global_
# MAML with the inner gradients detached.
defaults:
  - maml
  - _self_

optimizer: {name: fomaml}
estimator: {second_order: false}
