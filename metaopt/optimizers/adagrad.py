"""Adagrad and RMSprop: a rate for each weight, from its squared gradients."""

from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import ema_of_square, plus_ratio, root, root_plus, step_at_once, zeros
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
        if self.in_place and not self.eps_inside:
            v = memory["squares"], *self._factors()
            if step_at_once(now.params, now.grad, now.lr, v=v, eps=self.eps):
                return now.params, memory
        squares = self.gather(memory["squares"], now.grad)
        scale = root(squares + self.eps) if self.eps_inside else root_plus(squares, self.eps)
        return plus_ratio(now.params, -now.lr, now.grad, scale, self.in_place), {"squares": squares}

    def gather(self, squares: Tensor, grad: Tensor) -> Tensor:
        return squares.addcmul_(grad, grad) if self.in_place else squares.addcmul(grad, grad)

    def _factors(self) -> tuple[float, float]:
        return 1.0, 1.0


@rule("rmsprop")
class RMSprop(Adagrad):
    """Tieleman & Hinton 2012: v ← ρ·v + (1 − ρ)·g²; θ ← θ − η·g/(√v + ε).

    Adagrad with an average in place of the sum, so rates recover. torch calls ρ `alpha`; Hinton's value is 0.9.
    """

    eps: NonNegative = 1e-8
    rho: Decay = 0.99

    def gather(self, squares: Tensor, grad: Tensor) -> Tensor:
        return ema_of_square(squares, grad, self.rho, self.in_place)

    def _factors(self) -> tuple[float, float]:
        return self.rho, 1 - self.rho
