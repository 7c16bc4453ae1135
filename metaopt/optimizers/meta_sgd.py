"""Meta-SGD."""

from typing import ClassVar

import torch
from torch import Tensor

from metaopt.arguments import NonNegative
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled
from metaopt.optimizers.base import Memory, Now, Rule, Scope, rule


@rule("meta_sgd")
class MetaSGD(Rule):
    """Li et al. 2017: θ ← θ − α∘g, with a learned α for each weight, of either sign. All start at `initial_rate`."""

    lr: NonNegative = 1.0
    initial_rate: NonNegative = 0.05

    couples: ClassVar[Scope] = "model"

    def __post_init__(self) -> None:
        super().__post_init__()
        if "initial_rate" in self.learn:
            raise UserError("meta_sgd always learns its rates. Remove initial_rate from `learn`.")
        self.tunable = False
        self.rates = torch.nn.Parameter(torch.empty(0))

    def bind(self, layout: Layout) -> None:
        if not len(self.rates):
            self.rates.data = self.rates.new_full((layout.size,), self.initial_rate)

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        if len(self.rates) != layout.size:
            raise UserError(
                f"This meta_sgd has rates for {len(self.rates):,} weights, and the network has {layout.size:,}. "
                "Use it on the network that it was trained for."
            )
        return {}

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        return plus_scaled(now.params, -now.lr * self.rates, now.grad), memory
