# @package _global_
optimizee: {width: 48, depth: 5, activation: relu, init_std: null}
