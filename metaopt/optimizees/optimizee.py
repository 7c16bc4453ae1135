"""Any `nn.Module` as a pure function of rows of flat parameters."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map

from metaopt.draws import Draws, seeded
from metaopt.errors import UserError
from metaopt.kernels.backend import fusing
from metaopt.optimizees import as_built, fresh
from metaopt.optimizees.fresh import Network
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.mapping import OverRows, twice_differentiable
from metaopt.optimizees.rows import for_rows
from metaopt.optimizees.stand_ins import StandIns
from metaopt.optimizees.trial import (
    call_arguments,
    check_backward,
    check_second_derivative,
    main_output,
    refusing_layers_of,
    seen_shares,
    try_out,
)

Buffers = dict[str, Tensor]
Precision = Literal["float32", "bfloat16", "auto"]
Mode = bool | Literal["batch_norm"]  # Whether the module is in training mode, or only its batch norms are.


class Optimizee:
    """Works on a copy of the module, so the caller's is never changed.

    Inputs are [problems, B, ...], and consecutive rows share a problem's. A module may offer a faster
    `forward_rows(weights, buffers, inputs, train) -> (outputs, buffers)`, which must give its features when the
    weights lack the head. `precision="auto"` is bfloat16 on a CPU that has instructions for it, and else float32.
    The module is tried on `example`, a batch of inputs, which sets `output_shape`, `activations` and the head.
    """

    def __init__(
        self, network: Network, input_shape: tuple[int, ...], outputs: int, precision: Precision, example: Any = None
    ) -> None:
        self.precision, self._stand_ins = precision, StandIns()
        self._built: Callable[[], nn.Module] = partial(fresh.built, network, input_shape, outputs)
        with seeded(0, torch.device("cpu")):
            self.module = fresh.copied(original := self._built())
            self.dtype = dtype = fresh.dtype_of(self.module)
            example = torch.zeros(1, 2, *input_shape) if example is None else example
            self._example = tree_map(lambda x: x[0].to(dtype) if x.is_floating_point() else x[0], example)
            with refusing_layers_of(original):
                self.output_shape, self.activations, last = try_out(self.module, self._example)
            self.runs_rows = as_built.runs_rows(self.module)
            if not self.runs_rows:
                with self._stand_ins:
                    check_backward(fresh.copied(self.module), self._example, original)
            self._init_std = self._choose_starts(network, original)
            self.module.train()
            self._seen_shares = seen_shares(self.module, self._example)
            self._varying_buffers = self._find_varying_buffers()
        self.layout = _with_head(self.module, last)
        self._frozen = {name: x for name, x in self.module.named_parameters() if not x.requires_grad}
        layers = dict(self.module.named_modules())
        self._norms = [x for x in layers.values() if isinstance(x, _BatchNorm) and x.training]
        self._drops = any(isinstance(layer, _DropoutNd) for layer in layers.values())
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in layers.values())
        self._places, self._over_rows = _places(self.module), OverRows()

    def _choose_starts(self, network: Network, original: nn.Module) -> float | None:
        """Returns the deviation with which weights can simply be drawn, if there is one."""
        if not isinstance(network, nn.Module):
            std = as_built.drawn_with(original, whatever_its_weights=False)
            return std if std and self._built() is not original else None
        if not (std := as_built.drawn_with(original, whatever_its_weights=True)):
            fresh.warn_if_reset_differs(self.module)
            self._built = partial(fresh.reset, fresh.copied(self.module))
        return std

    def initial_params(self, draws: Draws) -> Tensor:
        """As if a function built the module anew, or a module's layers reset themselves, under the problem's seed."""
        if self._init_std:
            return self._init_std * draws.normal(self.layout.size)
        rows = []
        for module in self._fresh_modules(draws):
            weights = {name: x.detach()[None] for name, x in module.named_parameters()}
            rows.append(self.layout.flatten(weights).to(draws.keys.device))
        return torch.cat(rows)

    def drawn_buffers(self, draws: Draws) -> Buffers:
        """Those that differ from one build to the next, as spectral norm's do, for the weights of these draws."""
        if not self._varying_buffers:
            return {}
        built = [[*map(module.get_buffer, self._varying_buffers)] for module in self._fresh_modules(draws)]
        return {name: torch.stack(rows) for name, *rows in zip(self._varying_buffers, *built, strict=True)}

    def _find_varying_buffers(self) -> list[str]:
        """A frozen layer keeps its weights, and so its buffers too."""
        kept = {*self._seen_shares}
        for prefix, layer in self.module.named_modules():
            if {x.requires_grad for x in layer.parameters()} == {False}:
                kept |= dict(layer.named_buffers(prefix)).keys()
        if not (names := [name for name, _ in self.module.named_buffers() if name not in kept]):
            return []
        one, other = self._fresh_module(), self._fresh_module()
        return [name for name in names if not one.get_buffer(name).equal(other.get_buffer(name))]

    def _fresh_modules(self, draws: Draws) -> Iterator[nn.Module]:
        for key in draws.keys.tolist():
            with seeded(key, torch.device("cpu")):
                module = self._fresh_module()
            yield module

    def check_second_derivative(self) -> None:
        if not self.runs_rows:
            with seeded(0, torch.device("cpu")), twice_differentiable(self._recurrent), self._stand_ins:
                check_second_derivative(fresh.copied(self._fresh_module()), self._example)

    def _fresh_module(self) -> nn.Module:
        module = self._built()
        if any(map(is_lazy, module.parameters())):
            try_out(module := fresh.copied(module), self._example)
        return module

    def initial_buffers(self) -> Buffers:
        return {name: x[None] for name, x in self.module.named_buffers()}

    @property
    def keeps_statistics(self) -> bool:
        return bool(self._seen_shares)

    @cached_property
    def frozen_digest(self) -> float:
        """Tells one set of frozen weights from another. Unlike a hash, it hardly depends on how they were rounded."""
        sums = (x.float().add(1).square_().sum(dtype=torch.float64).item() - x.numel() for x in self._frozen.values())
        return math.fsum(sums)

    def fresh_statistics(self, params: Tensor, buffers: Buffers, inputs: Any) -> Buffers:
        """The buffers, with each batch norm's running statistics replaced by those of these inputs."""
        shares = self._seen_shares
        _, seen = self(params, buffers | {key: torch.zeros_like(buffers[key]) for key in shares}, inputs, train=True)
        return buffers | {key: seen[key] / share for key, share in shares.items() if seen[key].is_floating_point()}

    @property
    def head(self) -> tuple[str, ...]:
        """The names of the last layer's weight, and of its bias if it has one."""
        if not self.layout.head:
            raise UserError("This method needs an optimizee whose last layer is a trainable nn.Linear. Add one.")
        return self.layout.head

    def __call__(self, params: Tensor, buffers: Buffers, inputs: Any, train: Mode) -> tuple[Tensor, Buffers]:
        """Outputs [rows, B, outputs], and the new buffers."""
        return self._run(params, self.layout.unflatten(params), buffers, inputs, train)

    def features(self, params: Tensor, buffers: Buffers, inputs: Any, train: Mode) -> tuple[Tensor, Buffers]:
        """What the last layer is given: [rows, B, features]. `params` are laid out as `layout.body`."""
        weights, (weight, *bias) = self.layout.body.unflatten(params), self.head
        if not self._has_rows(train):
            size = self.layout.shapes[weight][1]
            weights[weight] = torch.eye(size, dtype=params.dtype, device=params.device).expand(len(params), -1, -1)
            weights |= {name: params.new_zeros(len(params), size) for name in bias}
        return self._run(params, weights, buffers, inputs, train, features=True)

    def _set_mode(self, train: Mode) -> None:
        if train == "batch_norm":
            self.module.eval()
            for layer in self._norms:
                layer.train()
        else:
            self.module.train(train)

    def _has_rows(self, train: Mode) -> bool:
        if train == "batch_norm" and self._drops:
            return False  # `forward_rows` has one switch for both.
        return fusing() and self.runs_rows

    def _run(
        self,
        params: Tensor,
        weights: dict[str, Tensor],
        buffers: Buffers,
        inputs: Any,
        train: Mode,
        features: bool = False,
    ) -> tuple[Tensor, Buffers]:
        native = self.precision == "auto" and params.is_cpu and torch.cpu._is_avx512_bf16_supported()
        with (
            torch.autocast(params.device.type, torch.bfloat16)
            if native or self.precision == "bfloat16"
            else nullcontext()
        ):
            if self._has_rows(train):
                module: Any = self.module
                frozen = {name: x.expand(len(params), *x.shape) for name, x in self._frozen.items()}
                outputs, buffers = module.forward_rows(weights | frozen, buffers, inputs, bool(train))
            else:
                self._set_mode(train)
                inputs = tree_map(lambda x: for_rows(x, len(params)).contiguous(), inputs)
                with (
                    twice_differentiable(self._recurrent),
                    self._stand_ins if self._stand_ins.needed else nullcontext(),
                ):
                    outputs, buffers = self._over_rows(partial(self._run_one, features), weights, buffers, inputs)
        return outputs.to(params.dtype), buffers

    def _run_one(
        self, features: bool, weights: dict[str, Tensor], buffers: Buffers, inputs: Any
    ) -> tuple[Tensor, Buffers]:
        buffers = {name: x.clone() for name, x in buffers.items()}  # Layers update them in place.
        from_head: list[Tensor] = []
        with ExitStack() as hooks:
            if features:  # The module may go on after its head, with a softmax for one.
                head = self.module.get_submodule(self.head[0].rpartition(".")[0])
                hooks.enter_context(head.register_forward_hook(lambda _, __, output: from_head.append(output)))
            given = weights | buffers
            tensors = {place: given[name] for place, name in self._places.items() if name in given}
            outputs = main_output(functional_call(self.module, tensors, *call_arguments(inputs), tie_weights=False))
        if from_head and from_head[-1].shape == outputs.shape:
            outputs = from_head[-1]
        return outputs, {name: x.detach() for name, x in buffers.items()}


def _places(module: nn.Module) -> dict[str, str]:
    """Each place that holds a tensor, with the tensor's first name.

    torch's own tying swaps a layer that is registered twice two times, and then fails to put its weights back.
    """
    first = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
    return {
        place: first[id(x)]
        for prefix, layer in module.named_modules()
        for members in (layer.named_parameters, layer.named_buffers)
        for place, x in members(prefix, recurse=False, remove_duplicate=False)
    }


def _with_head(module: nn.Module, last_layer: str) -> Layout:
    layout = Layout.of(module)
    names = tuple(name for name, _ in module.get_submodule(last_layer).named_parameters(last_layer, recurse=False))
    ranks = [len(layout.shapes.get(name, ())) for name in names]
    linear = ranks == [2, 1] or (ranks == [2] and isinstance(module.get_submodule(last_layer), nn.Linear))
    return replace(layout, head=names) if linear else layout
