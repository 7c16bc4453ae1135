# @package _global_
optimizer: {p: null, scale: 0.1, replay_share: 1.0}
