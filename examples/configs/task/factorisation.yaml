# @package _global_
defaults: [function, _self_]

task:
  loss: {_target_: examples.own_loss.loss, _partial_: true}
  start: {_target_: examples.own_loss.start, _partial_: true}
  problem: {_target_: examples.own_loss.problem, _partial_: true}
trainer: {horizon: 50, unroll: 10}
