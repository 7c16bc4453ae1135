"""What tasks that train a classifier share."""

from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from metaopt.draws import Draws
from metaopt.kernels.allocator import keep_large_blocks
from metaopt.kernels.backend import fusing
from metaopt.kernels.mlp import FusedGradient
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Buffers, Network, Optimizee, Precision
from metaopt.tasks.base import Task

_MOST_FUSED_WEIGHTS = 2**16  # Beyond this, a library's threaded matrix products win.


class Labelled(NamedTuple):
    inputs: Tensor  # [problems, B, ...]
    labels: Tensor  # [problems, B]
    train: bool  # The network's mode: whether batch norm uses this batch's statistics, and dropout is on.


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's mean, for logits [rows, B, classes] and labels [problems, B]."""
    labels = labels.repeat_interleave(len(logits) // len(labels), 0) if len(labels) < len(logits) else labels
    return -logits.mT.log_softmax(1).gather(1, labels[:, None]).mean((1, 2))


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's share of right answers. Logits that are not finite give no right answer."""
    top, answers = logits.mT.max(1)  # Classes are often the outer axis in memory, where argmax is slow.
    right = answers == labels.repeat_interleave(len(logits) // len(labels), 0)
    return (right & (top - logits.mT.amin(1)).isfinite()).to(logits.dtype).mean(1)


class Classification(Task):
    """Cross-entropy on batches of `Labelled` inputs."""

    def __init__(self, network: Network, input_shape: tuple[int, ...], classes: int, precision: Precision) -> None:
        self.optimizee = Optimizee(network, input_shape, classes, precision)
        self.layout = self.optimizee.layout
        self.convolutional = any(isinstance(layer, nn.Conv2d) for layer in self.optimizee.module.modules())
        module = self.optimizee.module
        self._fuses = (
            type(module) is MLP
            and module.fusable
            and precision == "float32"
            and self.layout.size <= _MOST_FUSED_WEIGHTS
            and type(self).loss is Classification.loss
        )
        if self.convolutional or self._fuses:
            keep_large_blocks()

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        self.optimizee.module.to(device, dtype)
        return super().to(device, dtype)

    def initial_params(self, draws: Draws) -> Tensor:
        return self.optimizee.initial_params(draws).to(self.dtype)

    def initial_buffers(self) -> Buffers:
        return self.optimizee.initial_buffers()

    def loss(self, params: Tensor, buffers: Buffers, batch: Labelled) -> tuple[Tensor, Buffers]:
        logits, buffers = self.optimizee(params, buffers, batch.inputs, batch.train)
        return cross_entropy(logits, batch.labels), buffers

    def gradient(
        self, params: Tensor, buffers: Buffers, batch: Labelled, differentiable: bool = False
    ) -> tuple[Tensor, Tensor, Buffers]:
        plain = partial(super().gradient, buffers=buffers, batch=batch, differentiable=differentiable)
        if not (self._fuses and fusing() and params.is_cpu and params.dtype == torch.float32):
            return plain(params)
        from metaopt.kernels.mlp_cpu import derivative  # numba is slow to import.

        mlp: Any = self.optimizee.module
        kernel = partial(derivative, mlp.sizes, mlp.activation_name, batch.inputs.flatten(2), batch.labels)
        if differentiable and params.requires_grad:
            with torch.enable_grad():
                loss, grad = FusedGradient.apply(params, kernel, lambda params: plain(params)[:2])
            return loss, grad, buffers
        return *kernel(params[:, None]), buffers

    def pixels(self, images: Tensor) -> Tensor:
        """From bytes [..., height, width, channels] to [..., channels, height, width] in [0, 1]."""
        return images.to(self.dtype).mul_(1 / 255).movedim(-1, -3)
