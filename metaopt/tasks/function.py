"""Any differentiable function as a task."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from metaopt.arguments import Split, checked
from metaopt.draws import Draws, seeded
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.mapping import OverRows
from metaopt.optimizees.optimizee import Buffers
from metaopt.optimizees.rows import for_rows
from metaopt.tasks.base import Batch, Problems, Task

_ONLY = "weights"


class Function(Task):
    """Minimises `loss(weights)`, or `loss(weights, problem())`, from `start()`. All three deal with one problem.

    `start` gives a tensor or a dict of them, and `problem` a tensor, or a tuple or dict of them. Both may draw from
    torch's global generator, which is seeded for each problem.
    """

    @checked
    def __init__(
        self, loss: Callable[..., Tensor], start: Callable[[], Any], problem: Callable[[], Any] | None = None
    ) -> None:
        self.function, self.start, self.problem, self._over_rows = loss, start, problem, OverRows()
        with seeded(0, self.device):
            weights = start()
        self._named = isinstance(weights, Mapping)
        named = weights if self._named else {_ONLY: weights}
        if not named or not all(isinstance(x, Tensor) and x.is_floating_point() for x in named.values()):
            raise UserError("`start` must give the weights. Return a floating-point tensor, or a dict of them.")
        self.layout = Layout({name: tuple(x.shape) for name, x in named.items()})
        self.to("cpu", next(iter(named.values())).dtype)
        draws = Draws.of(0, "trial", range(1))
        with torch.enable_grad():
            value, _ = self.loss(self.initial_params(draws).requires_grad_(), {}, self.sample(draws, "train").data)
        if value.shape != (1,) or not value.requires_grad:
            raise UserError("`loss` must give a single number. Compute it from the weights with torch's operations.")

    def sample(self, draws: Draws, split: Split) -> Problems:
        data = {"problem": self._drawn(self.problem, draws.fork("problem"))} if self.problem else {}
        return Problems(draws, split, data)

    def initial_params(self, draws: Draws) -> Tensor:
        weights = self._drawn(self.start, draws)
        return self.layout.flatten(weights if self._named else {_ONLY: weights})

    def loss(self, params: Tensor, buffers: Buffers, batch: Batch) -> tuple[Tensor, Buffers]:
        named = self.layout.unflatten(params)
        given = [tree_map(lambda x: for_rows(x, len(params)), batch["problem"])] if self.problem else []
        return self._over_rows(self._one, named if self._named else named[_ONLY], *given), buffers

    def _one(self, *arguments: Any) -> Tensor:
        with torch.enable_grad():  # Also in scoring, since it may take derivatives of its own.
            value = torch.as_tensor(self.function(*arguments)).squeeze()
        return value if torch.is_grad_enabled() else value.detach()

    def _drawn(self, function: Callable[[], Any], draws: Draws) -> Any:
        def stacked(*parts: Any) -> Tensor:
            tensors = [torch.as_tensor(part).detach() for part in parts]
            if len(shapes := {tuple(x.shape) for x in tensors}) > 1:
                raise UserError(f"Problems differ in shape: {min(shapes)} and {max(shapes)}. Pad them to one size.")
            x = torch.stack(tensors)
            return x.to(self.device, self.dtype if x.is_floating_point() else None)

        each = []
        for key in draws.keys.tolist():
            with seeded(key, self.device):
                each.append(function())
        return tree_map(stacked, *each)
