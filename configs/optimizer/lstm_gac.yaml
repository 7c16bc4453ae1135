defaults:
  - _pieces
  - _self_

name: lstm_gac
lr: 1.0
layers: 2
width: 20
p: 10.0
scale: 0.03
forget_bias: [1.0, 1.0]
averaged: 5
