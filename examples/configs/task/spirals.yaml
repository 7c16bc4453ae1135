# @package _global_
defaults: [dataset, _self_]

task:
  train: {_target_: examples.own_dataset.Spirals, arms: 3}
  batch_size: 64
trainer: {updates: 1000, horizon: 40, unroll: 10, meta_batch: 4}
