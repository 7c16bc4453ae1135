"""Where a problem's weights start."""

import math
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from metaopt.arguments import checked
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.optimizee import Buffers
from metaopt.optimizees.weights import Weights
from metaopt.tasks.base import Problems, Task
from metaopt.tasks.episodes import Episodes

_FEWEST_TRAINED = 0.1  # A share of the weights. Gains and biases that always start alike make up less.


class Start(nn.Module):
    """Fresh random weights for each problem, or one set for all that is `learned`, `pretrained`, or both.

    On episodes, the last layer may be replaced. `head="zero"` clears it. `head="class_means"` points each class's
    weights at the mean of its support features, so that the network starts as a nearest-mean classifier.
    """

    @checked
    def __init__(
        self,
        learned: bool = False,
        pretrained: bool = False,
        head: Literal["network", "zero", "class_means"] = "network",
    ) -> None:
        super().__init__()
        self.learned, self.pretrained, self.head = learned, pretrained, head
        self.weights: Weights | None = None
        self._awaits_weights = False
        self.register_load_state_dict_post_hook(Start._has_weights)
        if head == "class_means":
            self.log_sharpness = nn.Parameter(torch.tensor(math.log(10)), learned)

    def arguments(self) -> dict[str, Any]:
        return {"learned": self.learned, "pretrained": self.pretrained, "head": self.head}

    def bind(self, task: Task, seed: int) -> None:
        if (self.pretrained or self.head != "network") and not isinstance(task, Episodes):
            raise UserError("Only few-shot tasks have a pre-trained start or a new head. Use start=random or learned.")
        if (
            isinstance(task, Episodes)
            and task.batch_norm == "frozen"
            and task.initial_buffers()
            and not self.pretrained
        ):
            raise UserError("task.batch_norm=frozen needs a pre-trained start's statistics. Set it to support.")
        if isinstance(task, Episodes):
            task.check_logits()
        self._layout = task.layout
        if self.weights is None and (self.learned or self.pretrained):
            draws = Draws.of(seed, "start", range(1), task.device)
            self.weights = Weights(params := task.initial_params(draws), task.buffers_for(draws), self.learned)
            if self.pretrained and not task.frozen_digest:  # A network may bring trained weights of its own.
                unchanging = params == task.initial_params(draws.fork("again"))
                self._awaits_weights = unchanging.float().mean().item() < _FEWEST_TRAINED
        if self.weights is not None:
            self.weights.check_fits(task.layout)

    def _has_weights(self, *_: Any) -> None:
        self._awaits_weights = False

    @torch.no_grad()
    def adopt(self, embedding: Weights) -> None:
        """Takes a trained learner's embedding for all layers but the last."""
        assert self.weights is not None
        named = self._layout.unflatten(self.weights.params)
        for name, x in self._layout.body.unflatten(embedding.params).items():
            named[name].copy_(x)
        self.weights.keep(embedding.statistics)
        self._has_weights()

    def forward(self, task: Task, problems: Problems) -> tuple[Tensor, Buffers]:
        if self._awaits_weights:
            raise UserError(
                "This pre-trained start is still random. Train a learner, then call method.bind(task) and "
                "method.start.adopt(learner.embedding). Or give the task network=lambda *_: trained_model."
            )
        count = len(problems.draws)
        if self.weights is None:
            params, buffers = task.initial_params(draws := problems.draws.fork("start")), task.buffers_for(draws)
        else:
            params, buffers = self.weights.params.expand(count, -1), self.weights.statistics
        buffers = {name: x.expand(count, *x.shape[1:]) for name, x in buffers.items()}
        if self.head != "network":
            params = self._new_head(cast(Episodes, task), problems, params, buffers)
        return params, buffers

    def _new_head(self, task: Episodes, problems: Problems, params: Tensor, buffers: Buffers) -> Tensor:
        named = task.layout.unflatten(params)
        named |= {name: torch.zeros_like(named[name]) for name in task.optimizee.head}
        if self.head == "class_means":
            features, _ = task.optimizee.features(
                task.layout.body.flatten(named), buffers, problems.data["support"], task.batch_norm != "frozen"
            )
            means = functional.normalize(features, dim=2).unflatten(1, (task.size.ways, -1)).mean(2)
            length = features.norm(dim=2).mean(1).clamp(min=1e-6)[:, None, None]
            head, spare = task.optimizee.head[0], task.layout.shapes[task.optimizee.head[0]][0] - task.size.ways
            means = functional.pad(functional.normalize(means, dim=2), (0, 0, 0, spare))
            named[head] = means * self.log_sharpness.exp() / length
        return task.layout.flatten(named)
