name: conv4
filters: 32
downsample: pool
# Running statistics follow one episode's few steps closely, but average over many batches where they are kept.
momentum: ${if:${start.pretrained},0.1,${if:${learner},0.1,0.9}}
eps: 0.001
dropout: 0.0
feature_norm: null
