defaults:
  - _pieces
  - _self_

name: sgd
lr: 0.001
