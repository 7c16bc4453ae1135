# @package _global_
defaults:
  - _learner
  - _self_
  - override /optimizer: none

learner:
  name: matching_net
  train_shots: 5
  train_queries: 10
