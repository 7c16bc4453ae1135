# @package _global_
defaults:
  - _episodes
  - /optimizee: conv4
  - _self_
  - /optimizer: meta_lstm

task:
  name: dataset_episodes
  train: ???  # {_target_: your.Dataset, ...}
  validation: null
  test: null
