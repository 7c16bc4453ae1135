# @package _global_
defaults:
  - _optimization
  - _self_

task:
  batch_size: 128
  classes: null  # The labels to keep, such as [0, 1, 2, 3, 4].
  image_size: null
  grey: false
  standardize: false
  precision: float32
  data_dir: ${data_dir}
