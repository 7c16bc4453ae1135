"""A model's tensors as the rows that a rule steps."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.utils._pytree import tree_map_only

from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.base import Rule, State

SLICE = 2**19  # About the weights per call of a coordinatewise rule on a CPU, so that temporaries stay in the cache.
SMALL = 2**15  # Up to this size, copying a tensor into a shared row costs less than a call of its own.

Filed = dict[Tensor, Any]  # A torch optimizer's `state`.


def kind_of(weight: Tensor) -> tuple[torch.device, torch.dtype]:
    """Where and in what precision a rule computes. A model may be moved after its optimizer is made."""
    return weight.device, torch.float64 if weight.dtype == torch.float64 else torch.float32


def restored(saved: Any, weight: Tensor) -> Any:
    """A copy of the state that was filed under a weight, fit for where that weight is now."""
    return tree_map_only(Tensor, partial(_copy_to, *kind_of(weight)), saved)


def _copy_to(device: torch.device, dtype: torch.dtype, saved: Tensor) -> Tensor:
    return saved.to(device, dtype if saved.is_floating_point() else saved.dtype, copy=True)


class Copies:
    """A rule's copies, one for each device and precision that bundles have."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.made = rule, dict[tuple[torch.device, torch.dtype], Rule]()

    def fit_for(self, some: list["Bundle"], hyperparameters: dict[str, Any]) -> Iterator[tuple[Rule, "Bundle"]]:
        views = {}
        for bundle in some:
            if (kind := kind_of(bundle.weights[0])) not in self.made:
                self.made[kind] = copy.deepcopy(self.rule).to(*kind)
            if kind not in views:
                views[kind] = self.made[kind].replace(**hyperparameters, in_place=self.rule.built_in)
            yield views[kind], bundle


def bundles(named: Mapping[str, Tensor], scope: str) -> Iterator["Bundle"]:
    """Small tensors share one call of a coordinatewise rule. Others stand alone, unless the rule needs them all."""
    waiting: dict[str, Tensor] = {}
    for name, weight in named.items():
        if scope == "tensor" or (scope == "coordinate" and weight.numel() > SMALL):
            yield Bundle({name: weight}, scope)
            continue
        alike = all((weight.dtype, weight.device) == (other.dtype, other.device) for other in waiting.values())
        fits = alike and weight.numel() + sum(map(Tensor.numel, waiting.values())) <= SLICE
        if waiting and scope == "coordinate" and not fits:
            yield Bundle(waiting, scope)
            waiting = {}
        waiting[name] = weight
    if waiting:
        yield Bundle(waiting, scope)


class Bundle:
    """Tensors that the rule sees as one row. Their state is filed under the first, one entry a slice."""

    _rows: Sequence[tuple[Tensor, list[Tensor]]] = ()  # For the weights and the gradients, with their tensors' views.

    def __init__(self, named: dict[str, Tensor], scope: str) -> None:
        self.weights, self.scope = list(named.values()), scope
        self.layout = Layout({name: tuple(weight.shape) for name, weight in named.items()})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": ()}  # Pickling would part the views from their rows.

    def step(self, rule: Rule, filed: Filed, loss: Any, horizon: int | None) -> None:
        grads = [weight.grad for weight in self.weights]
        absent = [index for index, grad in enumerate(grads) if grad is None]
        if len(absent) == len(grads):
            return
        entry = filed[self.weights[0]]
        if "training_weights" in entry:
            self.hide_solution(filed)
        dense = [_dense(weight, grad) for weight, grad in zip(self.weights, grads, strict=True)]
        reuse = rule.in_place and self.scope == "coordinate" and len(dense) > 1  # A user's rule may keep views.
        params, grad = self._gather(dense) if reuse else (self._flatten(self.weights), self._flatten(dense))
        if not entry:
            size = self.layout.size
            count = round(size / SLICE) if self.scope == "coordinate" and params.is_cpu else 1
            width = math.ceil(size / max(count, 1))
            slices = [_stored(rule.init(part.clone(), self.layout, horizon)) for part in _split(params, width)]
            entry.update(width=width, slices=slices)
        loss = None if loss is None else torch.as_tensor(loss).to(params).reshape(1)
        hessian = (lambda: self._hessian(dense)) if any(g.requires_grad for g in dense) else None
        rule, slices = rule.replace(in_place=False) if absent else rule, entry["slices"]
        parts = zip(_split(params, entry["width"]), _split(grad, entry["width"]), strict=True)
        for index, (part, part_grad) in enumerate(parts):
            old = self._state(part, slices[index], horizon)
            new = rule.forward(old, part_grad, loss, hessian)
            if absent and rule.couples == "coordinate":
                new = self._keep_absent(old, new, absent)
            slices[index] = _stored(new, part, part_grad)
            if new.params is not part:
                part.copy_(new.params)
        self._write(params, absent)

    def check_state(self, filed: Filed) -> None:
        entry = filed.get(self.weights[0])
        if entry and entry["width"] != math.ceil(self.layout.size / len(entry["slices"])):
            raise UserError(
                "This state was saved for weights of other sizes. Load it for its own model, or do without."
            )

    def show_solution(self, rule: Rule, filed: Filed) -> None:
        entry = filed.get(self.weights[0])
        if entry and "training_weights" not in entry:
            params = self._flatten(self.weights)
            parts = _split(params, entry["width"])
            solved = [rule.solution(self._state(*pair, None)) for pair in zip(parts, entry["slices"], strict=True)]
            if solved[0] is not parts[0]:
                entry["training_weights"] = params.detach().clone()
                self._write(torch.cat(solved, 1))

    def hide_solution(self, filed: Filed) -> None:
        if "training_weights" in filed.get(self.weights[0], {}):
            self._write(filed[self.weights[0]].pop("training_weights"))

    def _state(self, params: Tensor, stored: dict[str, Any], horizon: int | None) -> State:
        step = stored["step"]
        return State(params, stored["memory"], step, torch.full_like(step, horizon) if horizon else step, self.layout)

    def _flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """One row; a view of a lone contiguous tensor."""
        flat = (tensors[0] if len(tensors) == 1 else _flatten_dense_tensors(tensors)).reshape(1, -1)
        _, dtype = kind_of(self.weights[0])
        return flat if flat.dtype == dtype else flat.to(dtype)

    def _gather(self, grads: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Copies weights and gradients into rows that stay, since making views of small tensors costs more."""
        device, dtype = kind_of(self.weights[0])
        if not self._rows or kind_of(self._rows[0][0]) != (device, dtype):
            rows = (torch.empty(1, self.layout.size, dtype=dtype, device=device) for _ in range(2))
            self._rows = [(row, self._views(row)) for row in rows]
        (params, of_params), (grad, of_grad) = self._rows
        torch._foreach_copy_(of_params + of_grad, self.weights + grads)
        return params, grad

    def _views(self, row: Tensor) -> list[Tensor]:
        if self._rows and row is self._rows[0][0]:
            return self._rows[0][1].copy()
        return list(_unflatten_dense_tensors(row.view(-1), self.weights))

    def _write(self, params: Tensor, absent: Sequence[int] = ()) -> None:
        if params.data_ptr() != self.weights[0].data_ptr():
            weights, parts = self.weights.copy(), self._views(params)
            for index in reversed(absent):
                del weights[index], parts[index]
            torch._foreach_copy_(weights, parts)

    def _keep_absent(self, old: State, new: State, absent: list[int]) -> State:
        """As in torch, a tensor without a gradient keeps its memory and its count of steps."""
        mask = self.layout.mask((index not in absent for index in range(len(self.weights))), old.params.device)

        def merge(after: Tensor, before: Tensor) -> Tensor:
            return after.where(mask.view(1, -1, *[1] * (after.ndim - 2)), before)

        memory = {name: merge(value, old.memory[name]) for name, value in new.memory.items()}
        return new._replace(memory=memory, step=merge(new.step, old.step))

    def _hessian(self, grads: list[Tensor]) -> Tensor:
        weights = [w if w.requires_grad else w.detach().requires_grad_() for w in self.weights]
        with torch.enable_grad():
            lines = [
                self._flatten(torch.autograd.grad(entry, weights, retain_graph=True, materialize_grads=True))
                for entry in self._flatten(grads)[0]
            ]
        return torch.stack(lines, 1)


def _dense(weight: Tensor, grad: Tensor | None) -> Tensor:
    return torch.zeros_like(weight) if grad is None else grad if grad.layout is torch.strided else grad.to_dense()


def _split(flat: Tensor, width: int) -> Sequence[Tensor]:
    return flat.split(width, 1) if flat.shape[1] > width else (flat,)


def _stored(state: State, *borrowed: Tensor) -> dict[str, Any]:
    """Copies what the rule kept of the model's own weights and gradients, which change in place."""
    places = [x.data_ptr() for x in borrowed]
    memory = {name: x.clone() if x.data_ptr() in places else x for name, x in state.memory.items()}
    return {"step": state.step, "memory": memory}
