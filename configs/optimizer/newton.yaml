defaults:
  - _pieces
  - _self_

name: newton
lr: 1.0
damping: 0.0
