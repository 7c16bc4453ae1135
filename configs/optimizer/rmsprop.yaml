defaults:
  - _pieces
  - _self_

name: rmsprop
lr: 0.01
eps: 1.0e-08
eps_inside: false
rho: 0.99
