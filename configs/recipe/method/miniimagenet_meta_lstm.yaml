# @package _global_
start: {pretrained: true, head: class_means}
pretraining: {updates_each: 14, validate_every: 7000}
trainer:
  updates: ${unless:${.minutes},1000}
