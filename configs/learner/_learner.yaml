# @package _global_
learner:
  train_ways: null
  train_shots: null
  train_queries: null
  logit_scale: 1.0
evaluation: {baselines: []}
