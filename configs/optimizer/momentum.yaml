defaults:
  - _pieces
  - _self_

name: momentum
lr: 0.001
momentum: 0.9
