# @package _global_
# The network of Vinyals et al. 2016. Finn et al.'s has downsample=stride, and learns more slowly.
optimizee: {filters: 64}
