defaults:
  - _pieces
  - _self_

name: nesterov
lr: 0.001
momentum: 0.9
