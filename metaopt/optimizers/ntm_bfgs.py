"""The NTM-BFGS optimizer, from the appendix of Andrychowicz et al. 2016."""

import torch
from torch import Tensor

from metaopt.arguments import Count
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled
from metaopt.optimizers.base import Memory, Now, rule
from metaopt.optimizers.coordinatewise_lstm import preprocess
from metaopt.optimizers.lstm_gac import GlobalAveragingLSTM

MOST_WEIGHTS = 2000


@rule("ntm_bfgs")
class NTMBFGS(GlobalAveragingLSTM):
    """An LSTM with global averaging cells that shares a P × P memory M among the P weights:

        (o, r, a, b, h) ← LSTM(preprocess(g), x, h)        θ ← θ + scale·o
        x ← M·r/P                                          M ← M + Σ a·bᵀ, over the write heads

    Each weight emits its own entry of the vectors r, a and b, and reads its entry of x at the next step. BFGS uses its
    inverse Hessian in the same two ways, by products with a vector and updates of low rank; here the vectors are
    learned. M starts at 0. Its size limits the rule to 2,000 weights.
    """

    write_heads: Count = 3

    def wire(self, inputs: int) -> None:
        self.build(inputs + 1, outputs=2 + 2 * self.write_heads)
        # Products of outputs that all start at zero would get no gradient.
        self.lstm.matrices()[-1][1:, :-1].uniform_(-1, 1)

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        rows, size = params.shape
        if size > MOST_WEIGHTS:
            raise UserError(
                f"ntm_bfgs takes at most {MOST_WEIGHTS:,} weights, and this model has {size:,}. "
                "Use a smaller model, or lstm_gac."
            )
        blank = {"matrix": params.new_zeros(rows, size, size), "read": torch.zeros_like(params)}
        return super().remember(params, layout) | blank

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        outputs, hidden = self.control(torch.cat([preprocess(now.grad, self.p), memory["read"][None]]), memory)
        step, r, a, b = outputs.movedim(0, -1).split([1, 1, self.write_heads, self.write_heads], -1)
        read = (memory["matrix"] @ r).squeeze(2) / r.shape[1]
        new = {"hidden": hidden, "matrix": memory["matrix"].baddbmm(a, b.mT), "read": read}
        return plus_scaled(now.params, now.lr * self.scale, step.squeeze(2)), new
