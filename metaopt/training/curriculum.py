"""The horizon curriculum of Chen et al. 2020."""

from dataclasses import dataclass
from typing import Literal

_FEWEST_VALIDATIONS = 3


@dataclass
class Curriculum:
    """A stage trains at one horizon and validates at the next. It ends when validation stops improving.

    If it has improved at all, the next stage begins from its best weights. If not, training stops. The last stage
    validates at its own horizon, and lasts as long as the budget.
    """

    horizons: list[int]
    stage: int = 0
    validations: int = 0
    has_improved: bool = False

    @property
    def horizon(self) -> int:
        return self.horizons[self.stage]

    @property
    def next_horizon(self) -> int:
        return self.horizons[min(self.stage + 1, len(self.horizons) - 1)]

    def judge(self, improved: bool) -> Literal["stay", "advance", "stop"]:
        """Takes note of a validation."""
        self.validations, self.has_improved = self.validations + 1, self.has_improved or improved
        if improved or self.validations < _FEWEST_VALIDATIONS or self.horizon == self.next_horizon:
            return "stay"
        if not self.has_improved:
            return "stop"
        self.stage, self.validations, self.has_improved = self.stage + 1, 0, False
        return "advance"
