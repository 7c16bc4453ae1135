defaults:
  - _pieces
  - _self_

name: swats
lr: 0.001
beta1: 0.9
beta2: 0.999
eps: 1.0e-09
tolerance: 0.001
relative: true
