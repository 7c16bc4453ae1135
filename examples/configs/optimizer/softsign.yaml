defaults: [_pieces, _self_]

_target_: examples.own_rule.SoftSign
name: softsign
lr: 0.1
momentum: 0.5
softness: 1.0
learn: [lr, momentum, softness]
