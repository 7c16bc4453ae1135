# @package _global_
defaults:
  - _optimization
  - /optimizee: mlp
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: mnist
  batch_size: 128
  precision: float32
  data_dir: ${data_dir}
