# @package _global_
task: {batch_norm: transductive, train_queries: 3}
optimizer: {lr: 0.4}
meta_optimizer: {lr: 0.003, decay_share: 0.8}
trainer:
  updates: ${unless:${.minutes},7500}
  horizon: 1
  meta_batch: 8
  validation_steps: 3
evaluation: {steps: 10}
