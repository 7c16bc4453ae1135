# @package _global_
defaults:
  - _optimization
  - /optimizee: none
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: quadratics
  dimension: 10
  distribution: uniform
trainer: {meta_batch: 64, validation_tasks: 1024}
evaluation: {tasks: 4096, tuning_tasks: 512}
