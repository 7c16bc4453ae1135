# @package _global_
defaults:
  - _ravi2017
  - _self_

task: {shots: 5}
optimizer: {grad_scale: 0.04}  # One over the number of support images.
optimizee: {momentum: 0.95}
trainer: {horizon: 8, updates: 50000}
evaluation: {published: 0.606}
