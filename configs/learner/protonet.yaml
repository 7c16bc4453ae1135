# @package _global_
defaults:
  - _learner
  - _self_
  - override /optimizer: none

learner:
  name: protonet
  train_ways: 20
  train_queries: 5
