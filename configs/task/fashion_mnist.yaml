# @package _global_
defaults:
  - mnist
  - _self_

task:
  name: fashion_mnist
