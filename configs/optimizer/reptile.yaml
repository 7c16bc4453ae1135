# @package _global_
# Nichol et al. 2018: the start moves towards the adapted weights. meta_optimizer=sgd gives the paper's outer step.
defaults:
  - adam@optimizer
  - /estimator/reptile
  - _self_

optimizer: {name: reptile, kind: adam, lr: 0.001, beta1: 0.0}
start: {learned: true}
trainer: {horizon: 8, unroll: null, meta_batch: 5}
evaluation: {steps: 50}
