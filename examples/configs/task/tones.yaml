# @package _global_
defaults:
  - dataset_episodes
  - _self_
  - override /optimizee: listener

task:
  train: {_target_: examples.own_network.tones}
  ways: 3
  shots: 2
  queries: 5
trainer: {updates: 300}
