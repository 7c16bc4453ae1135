# @package _global_
defaults:
  - _images
  - /optimizee: mlp
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: autoencoder
  dataset: mnist  # Or fashion_mnist or cifar10.
  batch_size: 64
evaluation: {tasks: 8, tuning_tasks: 1}
