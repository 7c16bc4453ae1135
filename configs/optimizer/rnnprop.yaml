# @package _global_
# Lv et al. 2017. Only the last loss of each window counts.
defaults:
  - _pieces@optimizer
  - _self_

optimizer:
  name: rnnprop
  lr: 1.0
  layers: 2
  width: 20
  scale: 0.1
  forget_bias: [1.0, 1.0]
  beta1: 0.95
  beta2: 0.95
  eps: 1.0e-08
  replay_share: 0.1
estimator: {weights: last}
