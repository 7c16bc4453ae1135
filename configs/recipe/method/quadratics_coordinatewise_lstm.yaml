# @package _global_
# Second derivatives of a quadratic are cheap, and teach the rule what its steps do to later gradients.
optimizer: {p: null, scale: 0.1, forget_bias: [0.0, 4.0], replay_share: 1.0}
estimator: {weights: last, second_order: true, normalize: false}
meta_optimizer: {clip_norm: 0.1, warmup: 20, decay_share: 1.0}
trainer:
  updates: ${unless:${.minutes},1600}
  unroll: 25
  meta_batch: 32
