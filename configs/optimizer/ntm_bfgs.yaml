defaults:
  - lstm_gac
  - _self_

name: ntm_bfgs
write_heads: 3
