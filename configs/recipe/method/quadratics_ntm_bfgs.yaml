# @package _global_
defaults:
  - quadratics_lstm_gac
