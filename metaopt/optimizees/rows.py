"""torch's layers for many rows of weights at once, in a few kernels each.

Vectors are [rows, N, features]. Maps are [images, rows·channels, height, width], with the rows as groups of channels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from metaopt.errors import UserError


def for_rows(x: Tensor, rows: int) -> Tensor:
    """From one entry a problem to one a row. Consecutive rows share a problem."""
    return x if len(x) == rows else x[:, None].expand(-1, rows // len(x), *x.shape[1:]).flatten(0, 1)


def image_shape(network: nn.Module, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(input_shape) != 3:
        raise UserError(
            f"{type(network).__name__} reads images, and this task's inputs have the shape {input_shape}. "
            "Choose another optimizee."
        )
    return input_shape


def as_maps(images: Tensor) -> Tensor:
    """From [problems, B, channels, height, width], with a group of channels for each problem."""
    return images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


class Rows:
    """One pass through a module's layers, each named as in the module. It collects the new running statistics."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor], buffers: dict[str, Tensor], train: bool) -> None:
        self.module, self.weights, self.buffers, self.train = module, weights, dict(buffers), train
        self.count = len(next(iter(weights.values())))

    def linear(self, name: str, x: Tensor) -> Tensor:
        return torch.baddbmm(self.weights[f"{name}.bias"][:, None], x, self.weights[f"{name}.weight"].mT)

    def head(self, features: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """What `forward_rows` returns."""
        return self.linear("head", features) if "head.weight" in self.weights else features, self.buffers

    def conv(self, name: str, maps: Tensor) -> Tensor:
        layer: Any = self.module.get_submodule(name)
        filters = self.weights[f"{name}.weight"].flatten(0, 1)
        bias = None if layer.bias is None else self.weights[f"{name}.bias"].flatten()
        return torch.conv2d(maps, filters, bias, layer.stride, layer.padding, groups=maps.shape[1] // layer.in_channels)

    def batch_norm(self, name: str, maps: Tensor) -> Tensor:
        """Vectors are passed as [images, rows·features]."""
        layer: Any = self.module.get_submodule(name)
        names = f"{name}.running_mean", f"{name}.running_var"
        self.buffers |= {key: self.buffers[key].clone(memory_format=torch.contiguous_format) for key in names}
        mean, variance = (self.buffers[key].view(-1) for key in names)
        gain, offset = (self.weights[f"{name}.{kind}"].flatten().contiguous() for kind in ("weight", "bias"))
        return functional.batch_norm(maps, mean, variance, gain, offset, self.train, layer.momentum, layer.eps)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        gain, offset = (self.weights[f"{name}.{kind}"][:, None] for kind in ("weight", "bias"))
        return torch.addcmul(offset, functional.layer_norm(x, x.shape[2:]), gain)

    def vectors(self, maps: Tensor) -> Tensor:
        return maps.reshape(len(maps), self.count, -1).transpose(0, 1)
