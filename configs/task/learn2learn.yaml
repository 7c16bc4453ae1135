# @package _global_
defaults:
  - _episodes
  - /optimizee: conv4
  - _self_
  - /optimizer: meta_lstm

task:
  name: learn2learn
  benchmark: cifarfs
  tasksets: null  # Or {_target_: your.function}, which returns the training, validation and test Taskset.
  data_dir: ${data_dir}
