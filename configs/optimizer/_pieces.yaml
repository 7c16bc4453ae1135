# What every rule takes.
clip_value: null
clip_norm: null
l2: 0.0
weight_decay: 0.0
warmup: 0
decay: none
decay_share: 1.0
learn: []
