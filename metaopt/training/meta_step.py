"""Applies a meta-gradient with any hand-designed rule."""

import math
from typing import Any

import torch

from metaopt.errors import UserError
from metaopt.optimizers import Newton, Rule, schedules
from metaopt.optimizers.adapter import TorchOptimizer
from metaopt.tasks.solver import Solver
from metaopt.training import ranks
from metaopt.training.gradients import Gradient


class MetaStep:
    """Averages over ranks, skips what is not finite, and decays the rate by the share of the budget that is spent."""

    def __init__(self, model: Solver, rule: Rule, start_rate: float = 1.0) -> None:
        if isinstance(rule, Newton):
            raise UserError("newton needs the Hessian of the meta-loss, which estimators do not give. Use adam.")
        named = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
        self.model, self.rule, self.rate = model, rule, rule.lr
        self.parameters = [x for _, x in named]
        groups = [
            {"params": members, "factor": start_rate if of_start else 1.0}
            for of_start in (False, True)
            if (members := [(name, x) for name, x in named if name.startswith("start.weights") == of_start])
        ]
        self.optimizer = TorchOptimizer(groups or [{"params": []}], rule.replace(decay="none"))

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
            for group in self.optimizer.param_groups:
                group["lr"] = self.rate * group["factor"]
            for parameter, grad in zip(self.parameters, gradient.values, strict=True):
                parameter.grad = grad
            self.optimizer.step()
        return loss, norm

    def state(self) -> dict[str, Any]:
        return {"rate": self.rate, "state": list(self.optimizer.state_dict()["state"].items())}

    def restore(self, state: dict[str, Any]) -> None:
        self.rate = state["rate"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(state["state"])})
