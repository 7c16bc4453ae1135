"""Any `nn.Module` as a pure function of rows of flat parameters."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from metaopt.draws import Draws, seeded
from metaopt.errors import UserError
from metaopt.kernels.backend import fusing
from metaopt.optimizees.layout import Layout

Buffers = dict[str, Tensor]
Network = nn.Module | Callable[[tuple[int, ...], int], nn.Module]  # A module, or (input shape, outputs) → module.
Precision = Literal["float32", "bfloat16", "auto"]


class Optimizee:
    """Works on a copy of the module, so the caller's is never changed.

    Inputs are [problems, B, ...], and consecutive rows share a problem's. A module may offer a faster
    `forward_rows(weights, buffers, inputs, train) -> (outputs, buffers)`, which must give its features when the
    weights lack the head. `precision="auto"` is bfloat16 on a CPU that has instructions for it, and else float32.
    """

    def __init__(self, network: Network, input_shape: tuple[int, ...], outputs: int, precision: Precision) -> None:
        with seeded(0, torch.device("cpu")):
            self.module = copy.deepcopy(network) if isinstance(network, nn.Module) else network(input_shape, outputs)
        self.layout, self.precision = Layout.of(self.module), precision
        if not self.layout.size:
            raise UserError("The optimizee has no trainable weights. Leave at least one with requires_grad=True.")
        self._frozen = {name: x for name, x in self.module.named_parameters() if not x.requires_grad}
        self._vectorises = True

    def initial_params(self, draws: Draws) -> Tensor:
        """N(0, init_std²) if the module names one. Otherwise each layer resets itself, under the problem's seed."""
        if std := getattr(self.module, "init_std", None):
            return std * draws.normal(self.layout.size)
        fresh, rows = copy.deepcopy(self.module).cpu(), []
        for key in draws.keys.tolist():
            with seeded(key, torch.device("cpu")):
                for layer in fresh.modules():
                    getattr(layer, "reset_parameters", lambda: None)()
            rows.append(self.layout.flatten({name: x.detach()[None] for name, x in fresh.named_parameters()}))
        return torch.cat(rows).to(draws.keys.device)

    def initial_buffers(self) -> Buffers:
        return {name: x[None] for name, x in self.module.named_buffers()}

    @property
    def head(self) -> tuple[str, str]:
        """The names of the last layer's weight and bias."""
        names = list(self.layout.layers.values())[-1]
        if [len(self.layout.shapes[name]) for name in names] != [2, 1]:
            raise UserError("This method needs an optimizee whose last layer is a trainable nn.Linear with a bias.")
        return names[0], names[1]

    def __call__(self, params: Tensor, buffers: Buffers, inputs: Tensor, train: bool) -> tuple[Tensor, Buffers]:
        """Outputs [rows, B, outputs], and the new buffers."""
        return self._run(self.layout.unflatten(params), buffers, inputs, train)

    def features(self, params: Tensor, buffers: Buffers, inputs: Tensor, train: bool) -> tuple[Tensor, Buffers]:
        """What the last layer is given: [rows, B, features]."""
        weights, (weight, bias) = self.layout.unflatten(params), self.head
        size = weights.pop(weight).shape[-1]
        del weights[bias]
        if not self._has_rows():
            identity = torch.eye(size, dtype=params.dtype, device=params.device).expand(len(params), -1, -1)
            weights |= {weight: identity, bias: params.new_zeros(len(params), size)}
        return self._run(weights, buffers, inputs, train)

    def _has_rows(self) -> bool:
        return fusing() and "forward_rows" in vars(type(self.module))  # A subclass may have changed `forward`.

    def _run(self, weights: dict[str, Tensor], buffers: Buffers, inputs: Tensor, train: bool) -> tuple[Tensor, Buffers]:
        native = self.precision == "auto" and inputs.is_cpu and torch.cpu._is_avx512_bf16_supported()
        with (
            torch.autocast(inputs.device.type, torch.bfloat16)
            if native or self.precision == "bfloat16"
            else nullcontext()
        ):
            if self._has_rows():
                module: Any = self.module
                rows = len(next(iter(weights.values()), inputs))
                frozen = {name: x.expand(rows, *x.shape) for name, x in self._frozen.items()}
                outputs, buffers = module.forward_rows(weights | frozen, buffers, inputs, train)
            else:
                outputs, buffers = self._run_any(weights, buffers, inputs, train)
        return outputs.to(inputs.dtype), buffers

    def _run_any(
        self, weights: dict[str, Tensor], buffers: Buffers, inputs: Tensor, train: bool
    ) -> tuple[Tensor, Buffers]:
        """Only the forward pass is vectorised: a second derivative through vmap(grad(...)) is wrong with batch norm."""
        self.module.train(train)
        rows = len(next(iter(weights.values())))
        inputs = inputs.repeat_interleave(rows // len(inputs), 0)

        def one(weights: dict[str, Tensor], buffers: Buffers, inputs: Tensor) -> tuple[Tensor, Buffers]:
            buffers = {name: x.clone() for name, x in buffers.items()}  # Layers update them in place.
            return functional_call(self.module, (weights, buffers), inputs), buffers

        if rows > 1 and self._vectorises and not buffers:
            try:
                return vmap(one)(weights, buffers, inputs)
            except RuntimeError:  # Recurrent layers, dropout and data-dependent branches need the loop.
                self._vectorises = False
        results = [one(_row(weights, row), _row(buffers, row), inputs[row]) for row in range(rows)]
        stacked = {name: torch.stack([new[name] for _, new in results]).detach() for name in buffers}
        return torch.stack([outputs for outputs, _ in results]), stacked


def _row(tensors: dict[str, Tensor], row: int) -> dict[str, Tensor]:
    return {name: x[row] for name, x in tensors.items()}
