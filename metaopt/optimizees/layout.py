"""The map between flat parameters [rows, P] and a module's named tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layout:
    shapes: dict[str, tuple[int, ...]]
    head: tuple[str, ...] = field(default=(), compare=False)  # The tensors of the last layer, if that is linear.

    @classmethod
    def of(cls, module: nn.Module) -> "Layout":
        """A tied weight appears once, and a frozen one not at all."""
        return cls({name: tuple(weight.shape) for name, weight in module.named_parameters() if weight.requires_grad})

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def layers(self) -> dict[str, list[str]]:
        """The names of the tensors that each submodule owns."""
        layers: dict[str, list[str]] = {}
        for name in self.shapes:
            layers.setdefault(name.rpartition(".")[0] or name, []).append(name)
        return layers

    def select(self, names: Iterable[str]) -> "Layout":
        return Layout({name: self.shapes[name] for name in names})

    @cached_property
    def body(self) -> "Layout":
        return self.select(name for name in self.shapes if name not in self.head)

    def mask(self, chosen: Iterable[bool], device: torch.device) -> Tensor:
        """[P], from a value for each tensor."""
        return torch.tensor([*chosen]).repeat_interleave(torch.tensor(self.sizes)).to(device)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views [rows, *shape] of each tensor."""
        parts = zip(self.shapes.items(), flat.split_with_sizes(self.sizes, 1), strict=True)
        return {name: part.view(flat.shape[0], *shape) for (name, shape), part in parts}

    def flatten(self, named: dict[str, Tensor]) -> Tensor:
        if not self.shapes:
            return next(iter(named.values())).flatten(1)[:, :0]
        return torch.cat([named[name].reshape(named[name].shape[0], -1) for name in self.shapes], 1)
