# @package _global_
defaults:
  - _ravi2017
  - _self_

task: {shots: 1}
optimizer: {grad_scale: 0.2}  # One over the number of support images.
optimizee: {momentum: 0.9}
trainer: {horizon: 12, updates: 75000}
evaluation: {published: 0.4344}
