"""Where an optimizee's module comes from, and its fresh weights for each problem."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import UninitializedBuffer, is_lazy

from metaopt.errors import UserError
from metaopt.memory import check_fits

Network = nn.Module | Callable[[tuple[int, ...], int], nn.Module]  # A module, or (input shape, outputs) → module.

_SMALLER = "Use a smaller optimizee."


def built(network: Network, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The module itself, or a new one from the function. Either may be the caller's, and must not be changed."""
    module: Any = network if isinstance(network, nn.Module) else _within_memory(network, input_shape, outputs)
    if not isinstance(module, nn.Module):
        raise UserError(f"The optimizee is a {type(module).__name__}. Give an nn.Module, or a function that makes one.")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise UserError("TorchScript cannot run with other weights than its own. Give the module before scripting it.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    return getattr(module, "_orig_mod", module)  # A compiled module has no second derivative.


def _within_memory(function: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """A layer registers its weights before it fills them, so they are counted while they take no memory yet."""
    sizes: dict[int, int] = {}

    def count(layer: nn.Module, name: str, weight: Tensor) -> None:
        if not is_lazy(weight):
            sizes[id(weight)] = weight.nbytes
            check_fits("The optimizee", 2 * sum(sizes.values()), torch.device("cpu"), _SMALLER)

    try:
        with register_module_parameter_registration_hook(count):
            return function(*arguments)
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        raise UserError(f"The optimizee's weights do not fit in memory. {_SMALLER}") from error


def copied(module: nn.Module) -> nn.Module:
    """On the CPU. Layers such as `weight_norm` keep their latest result, whose graph cannot be copied."""
    results = (x for layer in module.modules() for x in vars(layer).values() if isinstance(x, Tensor) and not x.is_leaf)
    unset = {id(x): UninitializedBuffer() for x in module.buffers() if is_lazy(x)}  # Nor can these.
    return copy.deepcopy(module, {id(x): x.detach().clone() for x in results} | unset).cpu()


def dtype_of(module: nn.Module) -> torch.dtype:
    found = {x.dtype for x in module.parameters() if x.requires_grad}
    if not found:
        raise UserError("The optimizee has no trainable weights. Leave at least one with requires_grad=True.")
    if found not in ({torch.float32}, {torch.float64}):
        raise UserError(
            f"The optimizee's weights are {' and '.join(sorted(map(str, found)))}. Make them all float32 or all "
            "float64. The task's precision=bfloat16 computes in bfloat16 on float32 weights."
        )
    return found.pop()


def reset(module: nn.Module) -> nn.Module:
    """A copy in which each layer has reset itself, children first, as when they are built."""

    def one(layer: nn.Module) -> None:
        getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", lambda: None))()

    return copied(module).apply(one)


def warn_if_reset_differs(module: nn.Module) -> None:
    """Many models initialise their layers from outside, and a reset loses that."""
    for (name, own), new in zip(module.named_parameters(), reset(module).parameters(), strict=True):
        before, after = (x.detach().square().mean().sqrt().item() for x in (own, new))
        if own.requires_grad and own.numel() >= 32 and not before / 3 <= after <= 3 * before:
            logging.getLogger(__name__).warning(
                f"Each problem resets the optimizee's layers, which takes the scale of {name} from {before:.2g} to "
                f"{after:.2g}. To keep the model's own initialisation, pass a function that builds it: "
                "lambda input_shape, outputs: Model(...)."
            )
            return
