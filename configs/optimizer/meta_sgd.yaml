# @package _global_
# Li et al. 2017: one step of MAML, with a learned rate for each weight.
defaults:
  - maml
  - _self_

optimizer: {name: meta_sgd, kind: meta_sgd, lr: 1.0, initial_rate: 0.05}
trainer: {horizon: 1}
