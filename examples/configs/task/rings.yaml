# @package _global_
defaults: [dataset, _self_]

task:
  train: {_target_: examples.another_dataset.rings}
  batch_size: 64
trainer: {horizon: 40, unroll: 10}
