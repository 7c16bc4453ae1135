# @package _global_
# The size of a meta-gradient changes faster than the usual 0.999 can follow.
meta_optimizer: {beta2: 0.99}
