defaults:
  - _pieces

name: mlp
lr: 0.001
width: 4
time: true
output: plain  # Or normalised, or orthogonalised.
mirrored: false
