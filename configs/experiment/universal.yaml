# @package _global_
# Makes the shipped rule `universal`. It trains on the tiny networks of the mixture.
defaults:
  - override /task: fashion_mnist
  - override /optimizer: mlp
  - override /estimator: es_single
  - _self_

task: {batch_size: 64, image_size: 14, standardize: true}
optimizee: {width: 64, depth: 3, activation: relu, init_std: null}
optimizer: {lr: 0.025, width: 2, time: false, output: orthogonalised, mirrored: true, decay: quadratic, weight_decay: 0.06}
estimator: {noise: 0.12}
meta_optimizer: {lr: 0.0015, warmup: 50, decay: linear, decay_share: 0.8}

mixture:
  - count: 4
    task: &small
      name: [mnist, fashion_mnist, cifar10]
      image_size: 8
      grey: true
      standardize: [true, false]
      batch_size: [32, 64]
      data_dir: ${data_dir}
    optimizee: {name: mlp, width: [16, 24, 32], depth: [2, 3, 4], activation: [relu, relu, tanh], init_std: null}
  - count: 4
    task: {<<: *small, image_size: [14, 16]}
    optimizee: {name: mlp, width: [16, 24], depth: [2, 3], activation: [relu, relu, tanh], init_std: null}
  - count: 2
    task: {name: autoencoder, dataset: [fashion_mnist, cifar10], image_size: 8, grey: true, batch_size: 32, data_dir: "${data_dir}"}
    optimizee: {name: mlp, width: [16, 24], depth: 3, activation: relu, init_std: null}
  - count: 1
    task: {<<: *small, name: fashion_mnist, batch_size: 32}
    optimizee: {name: conv4, filters: 8, downsample: stride}

trainer:
  updates: 7000
  horizon: 2000
  shortest_horizon: 400
  unroll: 25
  meta_batch: 16
  validate_every: 7000  # Keeps the last weights: one network is too narrow a judge to pick earlier ones.
  validation_tasks: 2
evaluation: {steps: 2000, tasks: 0}
