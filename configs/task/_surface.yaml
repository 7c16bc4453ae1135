# @package _global_
defaults:
  - _optimization
  - /optimizee: none
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  kind: surface
  shape: ${.name}
trainer: {meta_batch: 16}
evaluation: {tasks: 16, tuning_tasks: 16}
