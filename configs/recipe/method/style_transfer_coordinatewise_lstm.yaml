# @package _global_
meta_optimizer: {warmup: 20}
trainer:
  updates: ${unless:${.minutes},2000}
  unroll: 16
  validate_every: 200
