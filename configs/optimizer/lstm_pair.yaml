# Andrychowicz et al. 2016 on CIFAR: one LSTM for the convolutions' kernels, and one for all other tensors.
defaults:
  - _pieces
  - _self_

name: lstm_pair
kind: grouped
lr: 1.0
rules:
  conv*.weight: {name: coordinatewise_lstm, replay_share: 0.1}
  "*": {name: coordinatewise_lstm, replay_share: 0.1}
