# @package _global_
optimizee: null
