# @package _global_
# The Coordinatewise LSTM's recipe, so that the rules differ in nothing but what they share between weights.
optimizer: {p: null, scale: 0.1, forget_bias: [0.0, 4.0]}
estimator: {weights: last, second_order: true, normalize: false}
meta_optimizer: {clip_norm: 0.1, warmup: 20, decay_share: 1.0}
trainer:
  updates: ${unless:${.minutes},1600}
  unroll: 25
  meta_batch: 32
