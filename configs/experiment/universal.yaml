# @package _global_
# Makes the shipped rule `universal`. It trains on small MLPs alone, and validates on a larger one.
defaults:
  - override /task: fashion_mnist
  - override /optimizer: mlp
  - override /estimator: es_single
  - _self_

task: {batch_size: 64, image_size: 14, standardize: true}
optimizee: {width: 64, depth: 3, activation: relu, init_std: null}
optimizer: {lr: 0.025, width: 2, time: false, output: orthogonalised, mirrored: true, decay: quadratic, weight_decay: 0.06}
estimator: {noise: 0.12}
meta_optimizer: {lr: 0.001, warmup: 50, decay: linear, decay_share: 0.8}

mixture:
  - count: 10
    task:
      name: [mnist, fashion_mnist, fashion_mnist, cifar10]
      image_size: 8
      grey: true
      standardize: [true, false]
      batch_size: [32, 64]
      data_dir: ${data_dir}
    optimizee: {name: mlp, width: [16, 24, 32], depth: [2, 3, 4], activation: [relu, relu, tanh], init_std: null}
  - count: 2
    task: {name: autoencoder, dataset: [fashion_mnist, cifar10], image_size: 8, grey: true, batch_size: 32, data_dir: "${data_dir}"}
    optimizee: {name: mlp, width: [16, 24], depth: 3, activation: relu, init_std: null}

trainer:
  updates: 10000
  horizon: 2000
  shortest_horizon: 400
  unroll: 25
  meta_batch: 16
  validate_every: 500
  validation_tasks: 2
evaluation: {steps: 2000, tasks: 0}
