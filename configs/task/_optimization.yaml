# @package _global_
meta_optimizer: {lr: 0.01, warmup: 100, decay: linear, decay_share: 0.3}
