# @package _global_
task: {batch_norm: transductive, train_queries: 3}
optimizer: {lr: 1.0}
meta_optimizer: {lr: 0.003}
trainer: {horizon: 1, meta_batch: 8}
evaluation: {steps: 3}
