"""Rules that hand different tensors to different rules."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from metaopt.arguments import NonNegative
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.base import Hessian, Memory, Now, Rule, Scope, State, rule


class Partitioned(Rule):
    """A subclass says which rule takes which tensors. The others stay as they are. `lr` multiplies every rule's own."""

    couples: ClassVar[Scope] = "model"

    def parts(self, layout: Layout) -> dict[str, tuple[Rule, list[str]]]:
        """For each part's label, its rule and the names of its tensors."""
        raise NotImplementedError

    def bind(self, layout: Layout) -> None:
        for _, part, own in self._layouts(layout):
            part.bind(own)

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        named = layout.unflatten(params)
        return {
            f"{label}/{key}": value
            for label, part, own in self._layouts(layout)
            for key, value in part.init(own.flatten(named), own, horizon=1).memory.items()
        }

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        layout = now.before.layout
        new: Memory = {}
        named, grads = layout.unflatten(now.before.params), layout.unflatten(now.grad)
        for label, part, state in self._states(now.before._replace(params=now.params)):
            hessian = partial(_block, now.hessian, layout, state.layout) if now.hessian else None
            state = part(state, state.layout.flatten(grads), now.loss, hessian, now.lr)
            named |= state.layout.unflatten(state.params)
            new |= {f"{label}/{key}": value for key, value in state.memory.items()}
        return layout.flatten(named), new

    def solution(self, state: State) -> Tensor:
        if all(type(part).solution is Rule.solution for _, part, _ in self._layouts(state.layout)):
            return state.params
        named = state.layout.unflatten(state.params)
        for _, part, own in self._states(state):
            named |= own.layout.unflatten(part.solution(own))
        return state.layout.flatten(named)

    def observe(self, state: State) -> dict[str, Tensor]:
        return {key: value for _, part, own in self._states(state) for key, value in part.observe(own).items()}

    def trace(self, state: State) -> dict[str, Tensor]:
        return {key: value for _, part, own in self._states(state) for key, value in part.trace(own).items()}

    def _layouts(self, layout: Layout) -> list[tuple[str, Rule, Layout]]:
        return [(label, part, layout.select(names)) for label, (part, names) in self.parts(layout).items() if names]

    def _states(self, state: State) -> Iterator[tuple[str, Rule, State]]:
        named = state.layout.unflatten(state.params)
        for label, part, own in self._layouts(state.layout):
            prefix = f"{label}/"
            memory = {key.removeprefix(prefix): x for key, x in state.memory.items() if key.startswith(prefix)}
            yield label, part, state._replace(params=own.flatten(named), memory=memory, layout=own)


def _block(hessian: Hessian, whole: Layout, own: Layout) -> Tensor:
    """The second derivatives among one part's weights."""
    matrix = hessian()
    index = own.flatten(whole.unflatten(torch.arange(whole.size, device=matrix.device)[None]))[0]
    return matrix[:, index][:, :, index]


@rule("grouped")
class Grouped(Partitioned):
    """`Grouped(rules={"head.*": SGD(lr=0.1), "block*": Adam()})`: a tensor takes the first pattern that its name fits.

    A tensor that fits none is not changed, so the first entry alone is ANIL's inner loop. `head.*` also fits an
    optimizee's last linear layer, whatever its name.
    """

    rules: dict[str, Rule]
    lr: NonNegative = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.members = torch.nn.ModuleList(self.rules.values())
        self.tunable = all(part.tunable for part in self.rules.values())
        self.no_derivative = next((part.no_derivative for part in self.rules.values() if part.no_derivative), "")

    def check_schedule(self, horizon: int | None) -> None:
        super().check_schedule(horizon)
        for part in self.rules.values():
            part.check_schedule(horizon)

    def parts(self, layout: Layout) -> dict[str, tuple[Rule, list[str]]]:
        parts, free = {}, list(layout.shapes)
        for index, (pattern, part) in enumerate(self.rules.items()):
            names = [
                name for name in free if fnmatchcase(name, pattern) or (pattern == "head.*" and name in layout.head)
            ]
            if not names:
                raise UserError(f"No tensor is left for the pattern '{pattern}'. Fit it to one of: {', '.join(free)}.")
            parts[str(index)], free = (part, names), [name for name in free if name not in names]
        return parts
