"""What tasks that train a network share."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from metaopt.draws import Draws
from metaopt.kernels.allocator import keep_large_blocks
from metaopt.optimizees.optimizee import Buffers, Network, Optimizee, Precision
from metaopt.tasks.base import Task


class Labelled(NamedTuple):
    inputs: Any  # [problems, B, ...], or a dict of such
    labels: Any  # [problems, B, ...]
    train: bool  # The network's mode: whether batch norm uses this batch's statistics, and dropout is on.


class Supervised(Task):
    """A network's loss on `Labelled` batches. A subclass writes `criterion`, and says where batches come from."""

    def __init__(
        self, network: Network, input_shape: tuple[int, ...], outputs: int, precision: Precision, example: Any = None
    ) -> None:
        self.optimizee = Optimizee(network, input_shape, outputs, precision, example)
        self.layout, self.dtype = self.optimizee.layout, self.optimizee.dtype
        self.convolutional = any(isinstance(layer, nn.Conv2d) for layer in self.optimizee.module.modules())
        keep_large_blocks()

    @property
    def frozen_digest(self) -> float:
        return self.optimizee.frozen_digest

    def activations_of(self, examples: int) -> int:
        """Fused and in-place layers keep only a part of what all layers give."""
        return examples * self.optimizee.activations // 8

    def check_second_derivative(self) -> None:
        self.optimizee.check_second_derivative()

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each row's mean loss, for outputs [rows, B, ...] and targets [problems, B, ...]."""
        raise NotImplementedError

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        super().to(device, dtype)
        self.optimizee.module.to(device, self.dtype)
        return self

    def initial_params(self, draws: Draws) -> Tensor:
        return self.optimizee.initial_params(draws).to(self.dtype)

    def initial_buffers(self) -> Buffers:
        return self.optimizee.initial_buffers()

    def buffers_for(self, draws: Draws) -> Buffers:
        buffers = self.initial_buffers()
        return buffers | {name: x.to(buffers[name]) for name, x in self.optimizee.drawn_buffers(draws).items()}

    def loss(self, params: Tensor, buffers: Buffers, batch: Labelled) -> tuple[Tensor, Buffers]:
        outputs, buffers = self.optimizee(params, buffers, batch.inputs, batch.train)
        return self.criterion(outputs, batch.labels), buffers
