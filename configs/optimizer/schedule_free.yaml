defaults:
  - _pieces
  - _self_

name: schedule_free
lr: 0.0025
beta1: 0.9
beta2: 0.999
eps: 1.0e-08
