"""Applies a meta-gradient with any hand-designed rule."""

import math
from collections import defaultdict
from typing import Any

import torch

from metaopt.errors import UserError
from metaopt.optimizers import Newton, Rule, schedules
from metaopt.optimizers.bundle import Copies, Filed, bundles, restored
from metaopt.tasks.solver import Solver
from metaopt.training import ranks
from metaopt.training.gradients import Gradient


class MetaStep:
    """Averages over ranks, skips what is not finite, and decays the rate by the share of the budget that is spent.

    It steps bundles itself. A `torch.optim.Optimizer` would import torch's compiler, at a second and 150 MB a run.
    """

    def __init__(self, model: Solver, rule: Rule, start_rate: float = 1.0) -> None:
        if not isinstance(rule, Rule):
            raise UserError(
                "The meta-optimizer must be one of metaopt's rules, such as metaopt.optimizers.Adam(lr=1e-3)."
            )
        if isinstance(rule, Newton):
            raise UserError("newton needs the Hessian of the meta-loss, which estimators do not give. Use adam.")
        named = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
        self.model, self.rule, self.rate = model, rule, rule.lr
        self.parameters = [x for _, x in named]
        of_start = {name: x for name, x in named if name.startswith("start.weights")}
        groups = ({name: x for name, x in named if name not in of_start}, 1.0), (of_start, start_rate)
        self.groups = [(list(bundles(members, rule.scope)), factor) for members, factor in groups]
        self.numbered = [x for members, _ in groups for x in members.values()]  # As checkpoints number them.
        self.copies = Copies(rule.replace(decay="none"))
        self.filed: Filed = defaultdict(dict)

    def __call__(self, gradient: Gradient, progress: float) -> tuple[float, float]:
        """Returns the loss and the gradient's norm."""
        grads = [x for x in gradient.values if x is not None]
        ranks.average([gradient.loss, *grads, *(x for x in self.model.buffers() if x.is_floating_point())])
        # An update's one wait for the device: the trainer must know now whether its problems have diverged.
        loss, norm = torch.stack([gradient.loss, torch.nn.utils.get_total_norm(grads).to(gradient.loss)]).tolist()
        if math.isfinite(loss + norm):
            if self.rule.decay != "none":
                self.rate = (
                    self.rule.lr
                    * schedules.decay(self.rule.decay, self.rule.decay_share, torch.tensor(progress)).item()
                )
            for parameter, grad in zip(self.parameters, gradient.values, strict=True):
                parameter.grad = grad
            with torch.no_grad():
                for group, factor in self.groups:
                    for rule, bundle in self.copies.fit_for(group, {"lr": self.rate * factor}):
                        bundle.step(rule, self.filed, None, None)
        return loss, norm

    def state(self) -> dict[str, Any]:
        return {
            "rate": self.rate,
            "state": [(n, self.filed[x]) for n, x in enumerate(self.numbered) if x in self.filed],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.rate = state["rate"]
        self.filed = defaultdict(dict, {self.numbered[n]: restored(x, self.numbered[n]) for n, x in state["state"]})
