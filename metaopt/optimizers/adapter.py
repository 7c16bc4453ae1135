"""Any rule as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_map_only

from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.base import Rule, State

SLICE = 2**17  # Weights per call of a coordinatewise rule on a CPU, so that its temporaries stay in the cache.


class TorchOptimizer(torch.optim.Optimizer):
    """`TorchOptimizer(model.parameters(), rule)`, used like any optimizer of torch's.

    A parameter group may set any of the rule's hyperparameters, and schedulers work through its `lr`. Pass
    `model.named_parameters()` to rules that go by names (Muon, Grouped), and `horizon` to those with a `decay`.
    Half-precision weights get a float32 state.
    """

    def __init__(self, params: ParamsT, rule: Rule, horizon: int | None = None) -> None:
        self.rule, self.horizon = rule, horizon
        self._bundles: list[list[_Bundle]] = []
        now = rule.current()
        plain = {name: value for name, value in rule.arguments().items() if isinstance(value, float | int | str | None)}
        super().__init__(params, plain | {name: getattr(now, name).item() for name in rule.learn})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "betas" in param_group:
            raise UserError("metaopt's rules have no 'betas'. Set 'beta1' and 'beta2' in the parameter group.")
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        names = group.get("param_names") or map(str, range(len(group["params"])))
        self._bundles.append(list(_bundle(dict(zip(names, group["params"], strict=True)), self._rule_of(group).scope)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for rule, bundle in self._work():
                bundle.step(rule, self.state, loss, self.horizon)
        return loss

    @torch.no_grad()
    def eval(self) -> None:
        """Puts the rule's solution into the model, for scoring or saving. Only Schedule-Free's is not there already."""
        for rule, bundle in self._work():
            if type(rule).solution is not Rule.solution:
                bundle.show_solution(rule, self.state)

    @torch.no_grad()
    def train(self) -> None:
        """Undoes `eval`."""
        for _, bundle in self._work():
            bundle.hide_solution(self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"state": {}})  # torch would cast the state to the weights' type.
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, saved in state_dict["state"].items():
            weight = weights[index]
            self.state[weight] = tree_map_only(Tensor, lambda x, to=weight.device: x.to(to, copy=True), saved)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rule": self.rule, "horizon": self.horizon, "_bundles": self._bundles}

    def _rule_of(self, group: dict[str, Any]) -> Rule:
        return self.rule.replace(**{name: group[name] for name in self.defaults if name in group})

    def _work(self) -> Iterator[tuple[Rule, "_Bundle"]]:
        for group, bundles in zip(self.param_groups, self._bundles, strict=True):
            rule = self._rule_of(group)
            for bundle in bundles:
                yield rule, bundle


def _bundle(named: dict[str, Tensor], scope: str) -> Iterator["_Bundle"]:
    """Small tensors share one call of a coordinatewise rule. Others stand alone, unless the rule needs them all."""
    waiting: dict[str, Tensor] = {}
    for name, weight in named.items():
        alike = all((weight.dtype, weight.device) == (other.dtype, other.device) for other in waiting.values())
        fits = scope == "coordinate" and alike and weight.numel() + sum(map(Tensor.numel, waiting.values())) <= SLICE
        if waiting and scope != "model" and not fits:
            yield _Bundle(waiting, scope)
            waiting = {}
        waiting[name] = weight
    if waiting:
        yield _Bundle(waiting, scope)


class _Bundle:
    """Tensors that the rule sees as one row. Their state is filed under the first, one entry a slice."""

    def __init__(self, named: dict[str, Tensor], scope: str) -> None:
        self.weights, self.scope = list(named.values()), scope
        self.layout = Layout({name: tuple(weight.shape) for name, weight in named.items()})
        self.dtype = torch.promote_types(self.weights[0].dtype, torch.float32)

    def step(self, rule: Rule, filed: dict[Tensor, Any], loss: Any, horizon: int | None) -> None:
        grads = [weight.grad for weight in self.weights]
        present = [grad is not None for grad in grads]
        if not any(present):
            return
        self.hide_solution(filed)
        dense = [torch.zeros_like(w) if g is None else g.to_dense() for w, g in zip(self.weights, grads, strict=True)]
        params, grad = self._flatten(self.weights), self._flatten(dense)
        entry = filed[self.weights[0]]
        if "slices" not in entry:
            rule.to(params.device, self.dtype)
            entry["slices"] = [_stored(rule.init(part, self.layout, horizon)) for part in self._slices(params)]
        loss = None if loss is None else torch.as_tensor(loss).to(params).reshape(1)
        hessian = (lambda: self._hessian(dense)) if any(g.requires_grad for g in dense) else None
        for index, (part, part_grad) in enumerate(zip(self._slices(params), self._slices(grad), strict=True)):
            old = self._state(part, entry["slices"][index], horizon)
            new = rule.forward(old, part_grad, loss, hessian)
            if not all(present) and self.scope == "coordinate":
                new = self._keep_absent(old, new, present)
            part.copy_(new.params)
            entry["slices"][index] = _stored(new)
        self._write(params, present)

    def show_solution(self, rule: Rule, filed: dict[Tensor, Any]) -> None:
        entry = filed.get(self.weights[0], {})
        if "slices" in entry and "training_weights" not in entry:
            params = entry["training_weights"] = self._flatten(self.weights).clone()
            slices = zip(self._slices(params), entry["slices"], strict=True)
            self._write(torch.cat([rule.solution(self._state(part, stored, None)) for part, stored in slices], 1))

    def hide_solution(self, filed: dict[Tensor, Any]) -> None:
        if "training_weights" in filed.get(self.weights[0], {}):
            self._write(filed[self.weights[0]].pop("training_weights"))

    def _state(self, params: Tensor, stored: dict[str, Any], horizon: int | None) -> State:
        step = stored["step"]
        return State(params, stored["memory"], step, torch.full_like(step, horizon) if horizon else step, self.layout)

    def _flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """One row; a view of a lone contiguous tensor."""
        flat = tensors[0].reshape(1, -1) if len(tensors) == 1 else torch.cat([x.reshape(1, -1) for x in tensors], 1)
        return flat.to(self.dtype)

    def _slices(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split(SLICE, 1) if self.scope == "coordinate" and flat.shape[1] > SLICE and flat.is_cpu else (flat,)

    def _write(self, params: Tensor, wanted: list[bool] | None = None) -> None:
        if params.data_ptr() != self.weights[0].data_ptr():
            parts = params.view(-1).split_with_sizes(self.layout.sizes)
            for index, (weight, part) in enumerate(zip(self.weights, parts, strict=True)):
                if wanted is None or wanted[index]:
                    weight.copy_(part.view_as(weight))

    def _keep_absent(self, old: State, new: State, present: list[bool]) -> State:
        """As in torch, a tensor without a gradient keeps its memory and its count of steps."""
        mask = torch.tensor(present).repeat_interleave(torch.tensor(self.layout.sizes)).to(old.params.device)

        def merge(after: Tensor, before: Tensor) -> Tensor:
            return after.where(mask.view(1, -1, *[1] * (after.ndim - 2)), before)

        memory = {name: merge(value, old.memory[name]) for name, value in new.memory.items()}
        return new._replace(memory=memory, step=merge(new.step, old.step))

    def _hessian(self, grads: list[Tensor]) -> Tensor:
        with torch.enable_grad():
            lines = [
                self._flatten(torch.autograd.grad(entry, self.weights, retain_graph=True, materialize_grads=True))
                for entry in self._flatten(grads)[0]
            ]
        return torch.stack(lines, 1)


def _stored(state: State) -> dict[str, Any]:
    return {"step": state.step, "memory": state.memory}
