# @package _global_
defaults:
  - /optimizee: mlp
  - _self_
  - /optimizer: maml

task:
  _target_: examples.sinusoid.Sinusoid
  name: sinusoid
  shots: 10
optimizee: {width: 40, depth: 2, activation: relu, init_std: null}
trainer: {updates: 3000, validation_tasks: 100}
evaluation: {tasks: 200, baselines: [sgd]}
