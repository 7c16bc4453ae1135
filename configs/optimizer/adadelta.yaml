defaults:
  - _pieces
  - _self_

name: adadelta
lr: 1.0
rho: 0.9
eps: 1.0e-06
