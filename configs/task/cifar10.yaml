# @package _global_
defaults:
  - _images
  - /optimizee: convnet
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: cifar10
trainer: {validation_tasks: 2}
evaluation: {tasks: 8, tuning_tasks: 1}
