# @package _global_
defaults:
  - _surface
  - _self_

task:
  name: rosenbrock
