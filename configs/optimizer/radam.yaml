defaults:
  - _pieces
  - _self_

name: radam
lr: 0.001
beta1: 0.9
beta2: 0.999
eps: 1.0e-08
threshold: 5.0
