"""Any rule as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from metaopt.errors import UserError
from metaopt.optimizers import schedules
from metaopt.optimizers.base import Rule
from metaopt.optimizers.bundle import Bundle, Copies, bundles, restored
from metaopt.optimizers.sgd import SGD, descend

BETAS = ("beta1", "beta2")
_TORCHS_SWITCHES = "maximize", "amsgrad", "centered", "nesterov", "momentum", "dampening"
_NO_EXTRAS = {name: x for name, x in SGD().arguments().items() if name not in ("lr", "learn")}


class TorchOptimizer(torch.optim.Optimizer):
    """`TorchOptimizer(model.parameters(), rule)`, used like any optimizer of torch's. It steps a copy of the rule.

    A parameter group may set any of the rule's hyperparameters. Schedulers work through its `lr`, its `momentum` and
    its `betas`, the pair (beta1, beta2). Pass `model.named_parameters()` to rules that go by names (Muon, Grouped), and
    `horizon` to those with a `decay`. Half-precision weights get a float32 state.

    A rule sees one group at a time, so `clip_norm` and SWATS's switch are each group's own.
    """

    def __init__(self, params: ParamsT, rule: Rule, horizon: int | None = None) -> None:
        values = {name: x.item() if isinstance(x, Tensor) else x for name, x in rule.current().arguments().items()}
        plain: dict[str, Any] = {name: x for name, x in values.items() if isinstance(x, float | int | str | None)}
        if horizon is None and rule.open_ended:
            plain["decay"] = "none"
        self.rule, self.horizon = rule.replace(**plain), horizon
        self._bundles: list[list[Bundle]] = []
        self._copies, self._names = Copies(self.rule), list(values)
        if all(name in plain for name in BETAS):
            plain["betas"] = tuple(plain.pop(name) for name in BETAS)
        super().__init__(params, plain | {"rule": type(rule).__name__})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # A refused group must not stay.
        if "betas" in self.defaults:
            if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
                raise UserError(f"A parameter group has betas={group['betas']!r}. Give the pair (beta1, beta2).")
            group["betas"] = tuple(group.pop(name, beta) for name, beta in zip(BETAS, group["betas"], strict=True))
        elif "betas" in group:
            raise UserError(f"{self.rule!r} has no 'betas'. Remove them from the parameter group.")
        if lacking := [name for name in _TORCHS_SWITCHES if group.get(name) and name not in self._names]:
            raise UserError(f"{self.rule!r} has no '{lacking[0]}'. Remove it from the parameter group.")
        named = _named_weights(group)
        rule = self.rule.adjusted("a parameter group", **self._hyperparameters(group))
        rule.check_schedule(self.horizon)
        self.param_groups.append(group)
        self._bundles.append(list(bundles(named, rule.scope)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            progress = self._count_step(self.horizon) if self.horizon else None
            for group, own in zip(self.param_groups, self._bundles, strict=True):
                if self._only_descends(group):
                    descend(group["params"], group["lr"])
                    continue
                values = self._hyperparameters(group)
                if progress is not None and values["decay"] != "none":
                    factor = schedules.decay(values["decay"], values["decay_share"], progress).item()
                    values |= {"lr": values["lr"] * factor, "decay": "none"}
                for rule, bundle in self._copies.fit_for(own, values):
                    bundle.step(rule, self.state, loss, self.horizon)
        return loss

    @torch.no_grad()
    def eval(self) -> None:
        """Puts the rule's solution into the model, for scoring or saving. Only Schedule-Free's is not there already."""
        for rule, bundle in self._work():
            bundle.show_solution(rule, self.state)

    @torch.no_grad()
    def train(self) -> None:
        """Undoes `eval`."""
        for _, bundle in self._work():
            bundle.hide_solution(self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if any(group.get("rule") != self.defaults["rule"] for group in state_dict["param_groups"]):
            raise UserError(
                f"This state was not saved by a TorchOptimizer with {self.defaults['rule']}. "
                "Load it into the optimizer that saved it, or start without it."
            )
        before = dict(vars(self))
        try:
            self._load(state_dict)
        except UserError:
            vars(self).update(before)
            raise

    def _load(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"state": {}})  # torch would cast the state to the weights' type.
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, saved in state_dict["state"].items():
            self.state[weights[index]] = restored(saved, weights[index])
        self._bundles = [  # The saved groups may have another scope, through `clip_norm`.
            list(bundles(_named_weights(group), self.rule.replace(**self._hyperparameters(group)).scope))
            for group in self.param_groups
        ]
        for bundle in chain(*self._bundles):
            bundle.check_state(self.state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("rule", "horizon", "_bundles")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._copies, self._names = Copies(self.rule), list(self.rule.arguments())

    def _count_step(self, horizon: int) -> Tensor:
        """The share of the horizon before this step. A tensor's own count stands still while it has no gradient."""
        first = self.param_groups[0]
        if "steps_taken" not in first:  # A loaded state may have only the tensors' counts.
            first["steps_taken"] = max((int(x["slices"][0]["step"].max()) for x in self.state.values() if x), default=0)
        first["steps_taken"] += 1
        return torch.tensor((first["steps_taken"] - 1) / horizon, dtype=torch.float64, device="cpu")

    def _only_descends(self, group: dict[str, Any]) -> bool:
        """In half precision, torch would round the step before it adds it."""
        plain = type(self.rule) is SGD and self.horizon is None and _NO_EXTRAS.items() <= group.items()
        return plain and all(weight.itemsize >= 4 for weight in group["params"])

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        values = dict(zip(BETAS, group.get("betas", ()), strict=False)) | group
        return {name: values[name] for name in self._names if name in values}

    def _work(self) -> Iterator[tuple[Rule, Bundle]]:
        for group, own in zip(self.param_groups, self._bundles, strict=True):
            yield from self._copies.fit_for(own, self._hyperparameters(group))


def _named_weights(group: dict[str, Any]) -> dict[str, Tensor]:
    names = group.get("param_names") or map(str, range(len(group["params"])))
    named = dict(zip(names, group["params"], strict=True))
    if len(named) < len(group["params"]):
        raise UserError("Two parameters of a group have the same name. Use named_parameters(prefix=...).")
    if any(weight.is_complex() for weight in named.values()):
        raise UserError("Rules take real weights alone. Keep complex ones as real pairs, and use view_as_complex.")
    return named
