# @package _global_
learner:
  train_ways: null
  train_shots: null
  train_queries: null
evaluation: {baselines: []}
