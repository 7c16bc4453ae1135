# @package _global_
defaults:
  - _optimization
  - /optimizee: none
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: function
  loss: ???  # {_target_: your.function, _partial_: true}, and likewise the other two.
  start: ???
  problem: null
trainer: {meta_batch: 16, validation_tasks: 64}
evaluation: {tasks: 256, tuning_tasks: 32}
