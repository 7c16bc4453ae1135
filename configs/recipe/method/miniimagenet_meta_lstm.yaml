# @package _global_
# Each layer learns its own rule. The gates start almost shut, since a pre-trained network is easily spoilt.
task: {train_queries: 10}
start: {pretrained: true, head: zero}
optimizer: {per_layer: true, forget_bias: [9.0, 10.0], input_bias: [-9.0, -8.0]}
meta_optimizer: {lr: 0.003, clip_norm: 0.25, decay_share: 0.8}
pretraining: {updates_each: 8, validate_every: 5000}
trainer:
  updates: ${unless:${.minutes},2500}
  start_rate: 0.05
