# @package _global_
optimizer: {lr: 0.01}
meta_optimizer: {lr: 0.003}
trainer: {horizon: 1, meta_batch: 25}
evaluation: {steps: 5}
