defaults:
  - _pieces
  - _self_

name: adagrad
lr: 0.01
eps: 1.0e-10
eps_inside: false
