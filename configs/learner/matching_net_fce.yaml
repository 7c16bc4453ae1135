# @package _global_
defaults:
  - _learner
  - _self_
  - override /optimizer: none

learner:
  name: matching_net_fce
  train_shots: 5
  train_queries: 10
  reads: 3
meta_optimizer: {clip_norm: 0.25}
