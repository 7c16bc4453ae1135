defaults:
  - _pieces
  - _self_

name: local_swats
lr: 0.001
beta1: 0.9
beta2: 0.999
eps: 1.0e-09
tolerance: 0.02
check_every: 50
cap: 10.0
