# @package _global_
defaults:
  - _optimization
  - /optimizee: transformer
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: text
  path: null  # Python's own reference manual.
  context: 64
  batch_size: 32
  precision: float32
trainer: {validation_tasks: 2}
evaluation: {tasks: 8, tuning_tasks: 1}
