defaults:
  - _pieces
  - _self_

name: lion
lr: 0.0001
beta1: 0.9
beta2: 0.99
