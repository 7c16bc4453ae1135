"""Adagrad and RMSprop: a rate for each weight, from its squared gradients."""

from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import ema, plus_ratio, root, zeros
from metaopt.optimizers.base import Memory, Now, Rule, rule


@rule("adagrad")
class Adagrad(Rule):
    """Duchi et al. 2011: G ← G + g²; θ ← θ − η·g/(√G + ε).

    Weights that rarely get a gradient keep a large rate. G only grows, so every rate dies away. torch adds ε outside
    the root; `eps_inside` gives the √(G + ε) of many texts.
    """

    lr: NonNegative = 0.01
    eps: NonNegative = 1e-10
    eps_inside: bool = False

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "squares")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        squares = self.gather(memory["squares"], now.grad * now.grad)
        scale = root(squares + self.eps) if self.eps_inside else root(squares) + self.eps
        return plus_ratio(now.params, -now.lr, now.grad, scale), {"squares": squares}

    def gather(self, squares: Tensor, square: Tensor) -> Tensor:
        return squares + square


@rule("rmsprop")
class RMSprop(Adagrad):
    """Tieleman & Hinton 2012: v ← ρ·v + (1 − ρ)·g²; θ ← θ − η·g/(√v + ε).

    Adagrad with an average in place of the sum, so rates recover. torch calls ρ `alpha`; Hinton's value is 0.9.
    """

    eps: NonNegative = 1e-8
    rho: Decay = 0.99

    def gather(self, squares: Tensor, square: Tensor) -> Tensor:
        return ema(squares, square, self.rho)
