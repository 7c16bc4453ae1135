"""The multilayer perceptron."""

import itertools
import math
from typing import Literal

import torch
from torch import Tensor, nn

from metaopt.arguments import Count, Positive, Whole, checked
from metaopt.kernels.mlp import ACTIVATIONS as FUSED_ACTIVATIONS
from metaopt.optimizees.as_built import finish

_ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU}


class MLP(nn.Module):
    """`depth` hidden layers of `width` units, then a linear head.

    Weights and biases start from N(0, init_std²), as in Andrychowicz et al. 2016, or else as torch's do.
    """

    @checked
    def __init__(
        self,
        input_shape: tuple[Count, ...],
        outputs: Count,
        width: Count = 20,
        depth: Whole = 1,
        activation: Literal["sigmoid", "tanh", "relu", "elu", "gelu"] = "sigmoid",
        init_std: Positive | None = 0.01,
    ) -> None:
        super().__init__()
        sizes = [math.prod(input_shape)] + [width] * depth
        self.hidden = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))
        self.activation = _ACTIVATIONS[activation]()
        self.head = nn.Linear(sizes[-1], outputs)
        self.sizes, self.activation_name = [*sizes, outputs], activation
        finish(self, init_std)

    @property
    def fusable(self) -> bool:
        """Whether the CPU kernel can stand in for autograd: it knows three activations, and no frozen weights."""
        return self.activation_name in FUSED_ACTIVATIONS and all(x.requires_grad for x in self.parameters())

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs.flatten(1)
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.head(x)

    def forward_rows(
        self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, train: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """See `Optimizee`. Rows that share their inputs share one matrix product."""
        x = inputs.flatten(2).mT
        for name in [*(f"hidden.{index}" for index in range(len(self.hidden))), "head"]:
            if f"{name}.weight" not in weights:
                break
            weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
            x = torch.baddbmm(bias.reshape(len(x), -1, 1), weight.reshape(len(x), -1, x.shape[1]), x)
            x = x.view(*bias.shape, -1)
            x = x if name == "head" else self.activation(x)
        return x.mT, buffers
