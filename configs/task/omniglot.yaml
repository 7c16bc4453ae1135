# @package _global_
defaults:
  - _episodes
  - /optimizee: conv4
  - _self_
  - /optimizer: maml

task:
  name: omniglot
  image_size: 28
  flip: false
  shift: 2
  data_dir: ${data_dir}
