# @package _global_
defaults:
  - _learner
  - _self_
  - override /optimizer: none

learner:
  name: nearest_neighbor
  train_ways: 64
  train_shots: 1
  class_means: false
  neighbor_loss: 0.0
trainer:
  updates: ${unless:${.minutes},30000}
  validate_every: 2000
