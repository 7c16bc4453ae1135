# @package _global_
# MAML's network for Omniglot.
optimizee: {filters: 64, downsample: stride}
