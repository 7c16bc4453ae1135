# @package _global_
defaults:
  - _pieces@optimizer
  - _self_

optimizer:
  name: meta_lstm
  lr: 1.0
  width: 20
  p: 10.0
  grad_scale: 1.0
  forget_gate: true
  forget_bias: [4.0, 5.0]
  input_bias: [-5.0, -4.0]
  per_layer: false
start: {learned: true}
