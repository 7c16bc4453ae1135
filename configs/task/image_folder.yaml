# @package _global_
defaults:
  - _episodes
  - /optimizee: conv4
  - _self_
  - /optimizer: meta_lstm

task:
  name: image_folder
  root: ???
  image_size: 84
  channels: 3
  flip: false
  shift: 0
