# @package _global_
defaults:
  - _optimization
  - /optimizee: none
  - _self_
  - /optimizer: coordinatewise_lstm

task:
  name: style_transfer
  style: swirls  # Or mosaic, or an image file.
  image_size: 64
  root: null  # A folder of content pictures. Without one, they come from miniImageNet.
  content_weight: 10.0
  style_weight: 30.0
  roughness_weight: 1.0
  data_dir: ${data_dir}
trainer: {horizon: 128, unroll: 32, validation_tasks: 4}
evaluation: {tasks: 8, tuning_tasks: 4}
