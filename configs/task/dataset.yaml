# @package _global_
defaults:
  - _optimization
  - /optimizee: mlp
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: dataset
  train: ???  # {_target_: your.Dataset, ...}
  validation: null
  test: null
  loss: null  # Such as {_target_: torch.nn.L1Loss}.
  outputs: null
  batch_size: 128
  precision: float32
evaluation: {tasks: 8}
