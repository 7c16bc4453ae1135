"""Tries a module on a few examples, to learn what it does and to refuse what cannot be optimized."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map

from metaopt.errors import UserError
from metaopt.optimizees.fresh import copied


class Trial(NamedTuple):
    output_shape: tuple[int, ...]  # For one example.
    activations: int  # How many numbers the layers give for one example.
    last_layer: str  # The last to run, of those that own weights.


def call_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A module's positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def main_output(outputs: Any) -> Tensor:
    """Of several outputs, the one named `logits`, or else the first."""
    return tree_leaves(outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs)[0]


@torch.no_grad()
def try_out(module: nn.Module, inputs: Any) -> Trial:
    """It also gives lazy layers their weights."""
    sizes, owners = [x.numel() for x in tree_leaves(inputs)], [""]
    names = {layer: name for name, layer in module.named_modules()}

    def begin(layer: nn.Module, _: Any) -> None:
        if layer in names and any(True for _ in layer.parameters(recurse=False)):
            owners.append(names[layer])

    def end(layer: nn.Module, _: Any, outputs: Any) -> None:
        if not any(True for _ in layer.children()):
            sizes.extend(x.numel() for x in tree_leaves(outputs) if isinstance(x, Tensor))

    module.eval()
    with register_module_forward_pre_hook(begin), register_module_forward_hook(end):
        outputs = _outputs(module, inputs)
    return Trial(tuple(outputs.shape[1:]), sum(sizes) // len(tree_leaves(inputs)[0]), owners[-1])


def refusing_layers_of(original: nn.Module) -> AbstractContextManager[Any]:
    """While a copy runs. A layer that a closure still holds would not follow the copy into evaluation mode."""
    layers = {x: name for name, x in original.named_modules() if isinstance(x, _BatchNorm | _DropoutNd) and x.training}

    def refuse(layer: nn.Module, _: Any) -> None:
        if layer in layers:
            raise _closure_error(layers[layer])

    return register_module_forward_pre_hook(refuse)


def _closure_error(name: str) -> UserError:
    return UserError(
        f"The optimizee reaches {name} through a closure, such as a lambda that uses `self`, which a copy of the "
        "module cannot follow. Use a method or a layer instead."
    )


@torch.no_grad()
def seen_shares(module: nn.Module, inputs: Any) -> dict[str, float]:
    """For each buffer of a batch norm that training updates, the share that one pass has in its running average.

    A layer may run twice in a pass, as in a Siamese network, or stay in evaluation mode, as in a frozen backbone.
    """
    if not any(isinstance(layer, _BatchNorm) for layer in module.modules()):
        return {}
    module, runs = copied(module), Counter[nn.Module]()
    with register_module_forward_pre_hook(lambda layer, _: runs.update([layer] * layer.training)):
        _outputs(module, inputs)
    return {
        key: 1 - (1 - (layer.momentum or 1.0)) ** runs[layer]
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats and layer.momentum != 0 and runs[layer]
        for key, _ in layer.named_buffers(name, recurse=False)
    }


@torch.enable_grad()
def check_backward(module: nn.Module, inputs: Any, original: nn.Module) -> None:
    """Refuses a copy of `original` that would use other weights than a problem's.

    A closure still holds the original's. A layer that runs again in the backward pass would find the copy's own.
    """

    def refuse(*_: Any) -> None:
        raise UserError("The optimizee uses gradient checkpointing, which would give wrong gradients. Turn it off.")

    versions = {name: x._version for name, x in module.named_parameters() if x.requires_grad}
    module.train()
    outputs = _outputs(module, inputs)
    if changed := [name for name, version in versions.items() if module.get_parameter(name)._version != version]:
        raise UserError(f"The optimizee overwrites {changed[0]} as it runs, as max_norm does. Turn that off.")
    if not outputs.requires_grad:
        raise UserError("No trainable weight reaches the optimizee's output. Unfreeze one, or remove a detach.")
    theirs = {name: x for name, x in original.named_parameters() if x.requires_grad and not is_lazy(x)}
    reached = theirs and torch.autograd.grad(outputs.sum(), [*theirs.values()], retain_graph=True, allow_unused=True)
    if name := next((name for name, x in zip(theirs, reached, strict=True) if x is not None), None):
        raise _closure_error(name)
    with register_module_forward_pre_hook(refuse):
        outputs.sum().backward()


@torch.enable_grad()
def check_second_derivative(module: nn.Module, inputs: Any) -> None:
    """With `backward`, because `autograd.grad` passes silently over a function that is `once_differentiable`."""
    weights = [x for x in module.parameters() if x.requires_grad]
    module.train()
    loss = _outputs(module, inputs).square().sum()
    try:
        gradients = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        torch.stack([x.sum() for x in gradients]).sum().backward()
    except RuntimeError as error:
        raise UserError(
            f"The optimizee has no second derivative ({error}). Set estimator.second_order=false, as fomaml does."
        ) from error


def _outputs(module: nn.Module, inputs: Any) -> Tensor:
    arguments, keywords = call_arguments(inputs)
    try:
        return main_output(module(*arguments, **keywords))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        given = tree_map(lambda x: f"{x.dtype} {list(x.shape)}", inputs)
        raise UserError(
            f"The optimizee cannot read a batch of this task's inputs, {given}: {error}. "
            "Choose an optimizee that fits them."
        ) from error
