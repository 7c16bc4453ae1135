# @package _global_
defaults:
  - _images
  - /optimizee: mlp
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: mnist
