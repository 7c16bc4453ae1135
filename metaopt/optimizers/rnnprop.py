"""The RNNprop optimizer of Lv et al. 2017."""

import torch
from torch import Tensor

from metaopt.arguments import Decay, Positive, Share
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.adam import Moments
from metaopt.optimizers.arithmetic import filled, plus_scaled, root_plus
from metaopt.optimizers.base import Memory, Now, rule
from metaopt.optimizers.coordinatewise_lstm import Recurrent


@rule("rnnprop")
class RNNprop(Recurrent, Moments):
    """(o, h) ← LSTM(g/s, m̂/s, h); θ ← θ − scale·tanh(o), with Adam's m̂ and v̂, and s = √v̂ + ε.

    The inputs are the steps that RMSprop and Adam would take, so the rule is blind to the gradient's scale, and tanh
    bounds its own step. It thus carries over to networks on which the Coordinatewise LSTM fails.

    The paper passes the two inputs through a linear layer and an ELU first. Here they feed the LSTM directly, which
    lets the fused kernel replay a whole window at once.
    """

    scale: Positive = 0.1
    beta1: Decay = 0.95
    beta2: Decay = 0.95
    eps: Positive = 1e-8
    replay_share: Share = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.build(inputs=2, replay_share=self.replay_share)

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return Recurrent.remember(self, params, layout) | Moments.remember(self, params, layout)

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        (m, v), t = self.moments(now.grad, memory), now.plain_t
        size = root_plus(v / filled(self.beta2, t), self.eps)
        output, hidden = self.advance(torch.stack([now.grad, m / filled(self.beta1, t)]) / size, memory)
        params = plus_scaled(now.params, -now.lr * self.scale, output.tanh())
        return params, {"hidden": hidden, "m": m, "v": v}
