"""Shortcuts for metaopt's own networks hold only until a caller edits one. This tells whether that has happened."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def finish(network: nn.Module, init_std: float | None = None) -> None:
    """Ends a constructor: draws the trainable weights from N(0, init_std²), if it is given, and notes what is there."""
    for weight in network.parameters():
        if init_std and weight.requires_grad:
            nn.init.normal_(weight, std=init_std)
    vars(network).update(_layers_as_built=repr(network), _drawn=init_std and (init_std, _total(network)))


def runs_rows(network: nn.Module) -> bool:
    """Whether its `forward_rows` does what `forward` does. A subclass, another layer or a hook may change that."""
    if "forward_rows" not in vars(type(network)) or "forward" in vars(network):
        return False
    hooked = any(x._forward_hooks or x._forward_pre_hooks or x._backward_hooks for x in network.modules())
    return not hooked and vars(network).get("_layers_as_built") in (None, repr(network))


def drawn_with(network: nn.Module, whatever_its_weights: bool) -> float | None:
    """Its `init_std`, if new weights can be drawn without building it anew."""
    drawn: Any = vars(network).get("_drawn")
    if not drawn or not runs_rows(network):
        return None
    return drawn[0] if whatever_its_weights or math.isclose(_total(network).item(), drawn[1].item()) else None


def _total(network: nn.Module) -> Tensor:
    return torch.stack([x.detach().sum(dtype=torch.float64) for x in network.parameters()]).sum()
