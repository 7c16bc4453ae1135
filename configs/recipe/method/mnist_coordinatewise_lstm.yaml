# @package _global_
meta_optimizer: {warmup: 50}
trainer:
  updates: ${unless:${.minutes},3000}
  unroll: 10
