"""Any `nn.Module` as a pure function of rows of flat parameters."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map

from metaopt.draws import Draws, seeded
from metaopt.errors import UserError
from metaopt.kernels.backend import fusing
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.mapping import OverRows, twice_differentiable
from metaopt.optimizees.rows import for_rows

Buffers = dict[str, Tensor]
Network = nn.Module | Callable[[tuple[int, ...], int], nn.Module]  # A module, or (input shape, outputs) → module.
Precision = Literal["float32", "bfloat16", "auto"]


class Optimizee:
    """Works on a copy of the module, so the caller's is never changed.

    Inputs are [problems, B, ...], and consecutive rows share a problem's. A module may offer a faster
    `forward_rows(weights, buffers, inputs, train) -> (outputs, buffers)`, which must give its features when the
    weights lack the head. `precision="auto"` is bfloat16 on a CPU that has instructions for it, and else float32.
    The module is tried on `example`, a batch of inputs, which sets `output_shape` and `activations`.
    """

    def __init__(
        self, network: Network, input_shape: tuple[int, ...], outputs: int, precision: Precision, example: Any = None
    ) -> None:
        with seeded(0, torch.device("cpu")):
            self.module = copy.deepcopy(network) if isinstance(network, nn.Module) else network(input_shape, outputs)
            if example is not None:
                self.output_shape, self.activations = self._try(tree_map(lambda x: x[0], example))
        self.layout, self.precision = Layout.of(self.module), precision
        if not self.layout.size:
            raise UserError("The optimizee has no trainable weights. Leave at least one with requires_grad=True.")
        self._frozen = {name: x for name, x in self.module.named_parameters() if not x.requires_grad}
        layers = dict(self.module.named_modules())
        self.batch_norms = {
            name: x
            for name, x in layers.items()
            if isinstance(x, _BatchNorm) and x.track_running_stats and x.momentum != 0
        }
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in layers.values())
        self._over_rows = OverRows()

    @torch.no_grad()
    def _try(self, inputs: Any) -> tuple[tuple[int, ...], int]:
        """For one example: the shape of its outputs, and how many numbers the layers give on the way."""
        sizes = [x.numel() for x in tree_leaves(inputs)]

        def count(layer: nn.Module, _: Any, outputs: Any) -> None:
            if not any(True for _ in layer.children()):
                sizes.extend(x.numel() for x in tree_leaves(outputs) if isinstance(x, Tensor))

        arguments, keywords = _call(inputs)
        try:
            with nn.modules.module.register_module_forward_hook(count):
                outputs = _main_output(self.module.eval()(*arguments, **keywords))
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            given = tree_map(lambda x: f"{x.dtype} {list(x.shape)}", inputs)
            raise UserError(
                f"The optimizee cannot read a batch of this task's inputs, {given}: {error}. "
                "Choose an optimizee that fits them."
            ) from error
        return tuple(outputs.shape[1:]), sum(sizes) // len(tree_leaves(inputs)[0])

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

    def fresh_statistics(self, params: Tensor, buffers: Buffers, inputs: Any) -> Buffers:
        """The buffers, with each batch norm's running statistics replaced by those of these inputs."""
        shares = {  # From zero, one step of a running average keeps this share of what it sees.
            key: layer.momentum or 1.0
            for name, layer in self.batch_norms.items()
            for key, _ in layer.named_buffers(name)
        }
        _, seen = self(params, buffers | {key: torch.zeros_like(buffers[key]) for key in shares}, inputs, train=True)
        return buffers | {key: seen[key] / share for key, share in shares.items() if seen[key].is_floating_point()}

    @property
    def head(self) -> tuple[str, str]:
        """The names of the last layer's weight and bias."""
        names = list(self.layout.layers.values())[-1]
        if [len(self.layout.shapes[name]) for name in names] != [2, 1]:
            raise UserError("This method needs an optimizee whose last layer is a trainable nn.Linear with a bias.")
        return names[0], names[1]

    def __call__(self, params: Tensor, buffers: Buffers, inputs: Any, train: bool) -> tuple[Tensor, Buffers]:
        """Outputs [rows, B, outputs], and the new buffers."""
        return self._run(params, self.layout.unflatten(params), buffers, inputs, train)

    def features(self, params: Tensor, buffers: Buffers, inputs: Tensor, train: bool) -> tuple[Tensor, Buffers]:
        """What the last layer is given: [rows, B, features]."""
        weights, (weight, bias) = self.layout.unflatten(params), self.head
        size = weights.pop(weight).shape[-1]
        del weights[bias]
        if not self._has_rows():
            identity = torch.eye(size, dtype=params.dtype, device=params.device).expand(len(params), -1, -1)
            weights |= {weight: identity, bias: params.new_zeros(len(params), size)}
        return self._run(params, weights, buffers, inputs, train)

    def _has_rows(self) -> bool:
        return fusing() and "forward_rows" in vars(type(self.module))  # A subclass may have changed `forward`.

    def _run(
        self, params: Tensor, weights: dict[str, Tensor], buffers: Buffers, inputs: Any, train: bool
    ) -> tuple[Tensor, Buffers]:
        native = self.precision == "auto" and params.is_cpu and torch.cpu._is_avx512_bf16_supported()
        with (
            torch.autocast(params.device.type, torch.bfloat16)
            if native or self.precision == "bfloat16"
            else nullcontext()
        ):
            if self._has_rows():
                module: Any = self.module
                frozen = {name: x.expand(len(params), *x.shape) for name, x in self._frozen.items()}
                outputs, buffers = module.forward_rows(weights | frozen, buffers, inputs, train)
            else:
                self.module.train(train)
                inputs = tree_map(lambda x: for_rows(x, len(params)).contiguous(), inputs)
                with twice_differentiable(self._recurrent):
                    outputs, buffers = self._over_rows(self._run_one, weights, buffers, inputs)
        return outputs.to(params.dtype), buffers

    def _run_one(self, weights: dict[str, Tensor], buffers: Buffers, inputs: Any) -> tuple[Tensor, Buffers]:
        buffers = {name: x.clone() for name, x in buffers.items()}  # Layers update them in place.
        outputs = _main_output(functional_call(self.module, (weights, buffers), *_call(inputs)))
        return outputs, {name: x.detach() for name, x in buffers.items()}


def _call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A module's positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _main_output(outputs: Any) -> Tensor:
    """Of several outputs, the one named `logits`, or else the first."""
    return tree_leaves(outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs)[0]
