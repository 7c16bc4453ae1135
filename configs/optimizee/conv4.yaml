name: conv4
filters: 32
downsample: pool
momentum: 0.9
eps: 0.001
dropout: 0.0
feature_norm: null
