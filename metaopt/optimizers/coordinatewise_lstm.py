"""The LSTM optimizer of Andrychowicz et al. 2016, and what its descendants share with it."""

import math
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from metaopt.arguments import Count, NonNegative, Positive, Share, checked_fields
from metaopt.kernels.backend import cpu_kernel, fusing_on_cpu
from metaopt.kernels.lstm import LSTMStack
from metaopt.kernels.lstm_plain import StackShape
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled
from metaopt.optimizers.base import Memory, Now, Rule, rule

LogRange = Annotated[Positive, Field(le=80)]


def log_and_sign(x: Tensor, p: float) -> Tensor:
    """(ln|x|/p, sign x), or (−1, e^p·x) where |x| < e^−p: numbers of any scale as two inputs of about unit size."""
    if not fusing_on_cpu(x):
        return _log_and_sign(x, p)
    kernel = cpu_kernel("log_sign")
    return kernel.LogAndSign.apply(x, p, _log_and_sign) if x.requires_grad else kernel.log_and_sign(x, p)


def _log_and_sign(x: Tensor, p: float) -> Tensor:
    return torch.stack([x.abs().clamp_(min=math.exp(-p)).log_().div_(p), (x * math.exp(p)).clamp_(-1, 1)])


def preprocess(grad: Tensor, p: float | None) -> Tensor:
    """An LSTM's inputs [inputs, rows, P]: the gradient's logarithm and sign, or with no `p` the gradient itself."""
    return grad[None] if p is None else log_and_sign(grad, p)


@checked_fields
class Recurrent(Rule):
    """The base of rules that give each weight a state of one shared LSTM. A subclass calls `build`.

    The output layer starts at zero: a random one can stall meta-training at chance. The units' forget biases start
    spread over `forget_bias`; a unit with bias b remembers for about 1 + e^b steps.
    """

    lr: NonNegative = 1.0
    layers: Count = 2
    width: Count = 20
    scale: Positive = 0.03
    forget_bias: tuple[float, float] = (1.0, 1.0)

    thresholds: ClassVar[tuple[str, ...]] = ("p", "replay_share")
    rowwise = True

    def build(self, inputs: int, outputs: int = 1, replay_share: float = 1.0) -> None:
        self.tunable = False
        self.lstm = LSTMStack(StackShape(inputs, self.width, self.layers, outputs), replay_share)
        *layers, _ = self.lstm.matrices()
        for matrix in layers:
            matrix.uniform_(-(self.width**-0.5), self.width**-0.5)
            matrix[self.width : 2 * self.width, -1] += torch.linspace(*self.forget_bias, self.width)
        layers[0][:, :inputs] *= 5  # So that one or two inputs weigh as much as all the units.

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return {"hidden": self.lstm.initial_state(params)}

    def advance(self, inputs: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """The LSTM's one output [rows, P], and its new state."""
        output, hidden = self.lstm(inputs, memory["hidden"], self.in_place or self.one_way)
        return output.squeeze(0), hidden


@rule("coordinatewise_lstm")
class CoordinatewiseLSTM(Recurrent):
    """(o, h) ← LSTM(preprocess(g), h); θ ← θ + scale·o, for each weight apart.

    All weights share the LSTM and each has its own state h, so one trained rule fits a model of any size. `p=None`
    feeds the raw gradient.
    """

    p: LogRange | None = 10.0
    replay_share: Share = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.build(inputs=1 if self.p is None else 2, replay_share=self.replay_share)

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        output, hidden = self.advance(preprocess(now.grad, self.p), memory)
        return plus_scaled(now.params, now.lr * self.scale, output), {"hidden": hidden}
