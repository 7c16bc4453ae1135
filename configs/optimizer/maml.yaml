# @package _global_
# Finn et al. 2017: SGD from a learned start, differentiated through its steps.
defaults:
  - sgd@optimizer
  - _self_

optimizer: {name: maml, kind: sgd, lr: 0.05}
start: {learned: true}
objective: held_out
estimator: {weights: last, second_order: true, normalize: false}
meta_optimizer: {lr: 0.001}
trainer: {horizon: 5, unroll: null, meta_batch: 4}
