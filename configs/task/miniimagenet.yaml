# @package _global_
defaults:
  - _episodes
  - /optimizee: conv4
  - _self_
  - /optimizer: meta_lstm

task:
  name: miniimagenet
  image_size: 84
  flip: true
  shift: 8
  data_dir: ${data_dir}
