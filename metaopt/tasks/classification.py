"""What tasks that train a classifier share."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from metaopt.kernels.backend import cpu_kernel, fusing_on_cpu
from metaopt.kernels.mlp import FusedGradient
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Buffers
from metaopt.optimizees.rows import for_rows
from metaopt.tasks.supervised import Labelled, Supervised

_MOST_FUSED_WEIGHTS = 2**18  # Beyond this, a library's threaded matrix products win.


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's mean, for logits [rows, B, classes] and labels [problems, B]."""
    return -logits.mT.log_softmax(1).gather(1, for_rows(labels, len(logits))[:, None]).mean((1, 2))


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's share of right answers. Logits that are not finite give no right answer."""
    top, answers = logits.mT.max(1)  # Classes are often the outer axis in memory, where argmax is slow.
    right = answers == for_rows(labels, len(logits))
    return (right & (top - logits.mT.amin(1)).isfinite()).to(logits.dtype).mean(1)


class Classification(Supervised):
    """Cross-entropy on batches of `Labelled` inputs."""

    @cached_property
    def _fuses(self) -> bool:
        module = self.optimizee.module
        return (
            type(module) is MLP
            and self.optimizee.runs_rows
            and module.fusable
            and self.optimizee.precision == "float32"
            and self.layout.size <= _MOST_FUSED_WEIGHTS
            and (type(self).loss, type(self).criterion) == (Classification.loss, Classification.criterion)
        )

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(outputs, targets)

    def gradient(
        self, params: Tensor, buffers: Buffers, batch: Labelled, differentiable: bool = False
    ) -> tuple[Tensor, Tensor, Buffers]:
        plain = partial(super().gradient, buffers=buffers, batch=batch, differentiable=differentiable)
        if not (self._fuses and fusing_on_cpu(params)):
            return plain(params)
        mlp: Any = self.optimizee.module
        kernel = cpu_kernel("mlp").Derivatives(mlp.sizes, mlp.activation_name, batch.inputs, batch.labels, params)
        if differentiable and params.requires_grad:
            with torch.enable_grad():
                loss, grad = FusedGradient.apply(params, kernel, lambda params: plain(params)[:2])
        else:
            loss, grad = kernel.gradient()
        return loss, grad, buffers

    def pixels(self, images: Tensor) -> Tensor:
        """From bytes [..., height, width, channels] to [..., channels, height, width] in [0, 1]."""
        return images.to(self.dtype).mul_(1 / 255).movedim(-1, -3)
