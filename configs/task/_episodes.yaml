# @package _global_
task:
  ways: 5
  shots: 1
  queries: 15
  train_shots: null
  train_queries: null
  batch_size: null
  batch_norm: ${if:${start.pretrained},frozen,support}
  precision: auto
objective: query
start: {learned: true}
estimator: {weights: last, normalize: false}
meta_optimizer: {lr: 0.001, warmup: 20, decay: linear, decay_share: 0.5}
trainer:
  updates: ${unless:${.minutes},3000}
  horizon: 5
  unroll: null
  validation_tasks: 200
evaluation: {tasks: 600, curve_tasks: 100, baselines: [sgd], tuning_tasks: 100}
