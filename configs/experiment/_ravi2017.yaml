# @package _global_
# The Meta-Learner LSTM as its authors' code trains it: from scratch, with no augmentation.
defaults:
  - override /task: miniimagenet
  - override /optimizer: meta_lstm

task: {flip: false, shift: 0, train_queries: null, batch_norm: support, precision: float32}
optimizer: {forget_gate: true, forget_bias: [4.0, 5.0], input_bias: [-5.0, -4.0], per_layer: false}
start: {learned: true, pretrained: false, head: network}
meta_optimizer: {lr: 0.001, beta2: 0.999, clip_norm: 0.25, warmup: 0, decay: none}
trainer: {meta_batch: 1, start_rate: 1.0, validate_every: 1000, validation_tasks: 100}
