"""Tunes a rule's rate, and other hyperparameters on request, with all settings as rows of one run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from metaopt.tasks.solver import Solver
from metaopt.training.evaluation import Exam, mean_or_inf

FIRST_RATES = 1e-4, 30.0
_WIDEST_DECADES = -12, 8
_WIDENING = 2


@dataclass(frozen=True)
class Tuning:
    settings: list[dict[str, float]]
    values: dict[str, list[float]]  # For each of the task's criteria, each setting's mean. Infinite if it diverged.

    def best(self, criterion: str) -> dict[str, float]:
        """Of equals, the one tried first."""
        values = self.values[criterion]
        return self.settings[values.index(min(values))]

    def by_rate(self, criterion: str) -> dict[float, float]:
        """The best value at each rate, in ascending order of rates."""
        pairs = sorted(zip((setting["lr"] for setting in self.settings), self.values[criterion], strict=True))
        return {rate: min(value for _, value in group) for rate, group in itertools.groupby(pairs, lambda x: x[0])}


def tune(
    exam: Exam,
    solver: Solver,
    others: Mapping[str, Sequence[float]] | None = None,
    per_decade: int = 2,
    rates: tuple[float, float] = FIRST_RATES,
) -> Tuning:
    """Tries the span of `rates`, and goes further whenever the best lies at an edge or all diverge.

    It widens by half of that span at a time, and by at most two decades.
    """
    others, tuning = others or {}, Tuning([], {criterion: [] for criterion in exam.task.criteria})
    low, high = sorted(round(math.log10(rate) * per_decade) for rate in rates)
    wanted = list(range(low, high + 1))
    reach = max(1, min(_WIDENING * per_decade, (high - low) // 2))

    def rate(index: int) -> float:
        return float(f"{10 ** (index / per_decade):.{1 if per_decade <= 3 else 3}g}")

    while wanted:
        combinations = itertools.product(map(rate, wanted), *others.values())
        grid = [dict(zip(["lr", *others], values, strict=True)) for values in combinations]
        metrics = exam(solver, grid).metrics
        tuning.settings.extend(grid)
        for criterion, values in tuning.values.items():
            values.extend(mean_or_inf(metrics[criterion]).tolist())
        best = {tuning.best(c)["lr"] if min(values) < math.inf else rate(low) for c, values in tuning.values.items()}
        wanted = []
        if rate(low) in best and low > _WIDEST_DECADES[0] * per_decade:
            wanted, low = list(range(low - 1, low - reach - 1, -1)), low - reach
        if rate(high) in best and high < _WIDEST_DECADES[1] * per_decade:
            wanted, high = wanted + list(range(high + 1, high + reach + 1)), high + reach
    return tuning
