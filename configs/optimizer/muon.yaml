defaults:
  - _pieces
  - _self_

name: muon
lr: 0.001
momentum: 0.95
nesterov: true
scaling: match_adamw
adam_for: ['*head.*', fc.*, classifier.*, '*embed*']
