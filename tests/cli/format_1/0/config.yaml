seed: 0
device: cpu
threads: null
backend: auto
data_dir: null
run_dir: null
resume: null
init_from: null
checkpoint: null
learner: null
objective: train
start:
  learned: false
  pretrained: false
  head: network
estimator:
  name: truncated
  weights: uniform
  second_order: false
  normalize: true
trainer:
  minutes: null
  updates: 4
  horizon: 6
  unroll: 2
  meta_batch: 1
  start_rate: 1.0
  validate_every: 2
  validation_tasks: 2
  validation_steps: 6
  log_every: 1
  save_seconds: 30.0
pretraining:
  checkpoint: null
  share: 0.7
  updates_each: 10
  validate_every: 2000
  learner:
    name: nearest_neighbor
    train_ways: 16
    train_shots: 4
    class_means: true
    neighbor_loss: 2.0
  optimizer:
    name: adamw
    lr: 0.003
    weight_decay: 0.05
    warmup: 100
    decay: linear
    decay_share: 0.5
optimizers: []
evaluation:
  split: test
  steps: 6
  tasks: 2
  baselines: []
  tuning_tasks: 2
  rates_per_decade: 2
  tune: {}
  published: null
meta_optimizer:
  clip_value: null
  clip_norm: null
  l2: 0.0
  weight_decay: 0.0
  warmup: 100
  decay: linear
  decay_share: 0.3
  learn: []
  name: adam
  lr: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  bias_correction: true
logger:
  name: none
optimizee: null
task:
  name: quadratics
  dimension: 2
  distribution: uniform
optimizer:
  clip_value: null
  clip_norm: null
  l2: 0.0
  weight_decay: 0.0
  warmup: 0
  decay: none
  decay_share: 1.0
  learn: []
  name: coordinatewise_lstm
  lr: 1.0
  layers: 1
  width: 2
  p: null
  scale: 0.1
  replay_share: 1.0
