# @package _global_
# SGD on all weights, from a pre-trained start. trainer.updates and trainer.minutes are the pre-training's.
defaults:
  - sgd@optimizer
  - _self_

optimizer: {name: finetune, kind: sgd, lr: 0.01}
start: {learned: false, pretrained: true}
pretraining: {updates_each: 1}
trainer:
  updates: ${unless:${.minutes},30000}
  horizon: 15
