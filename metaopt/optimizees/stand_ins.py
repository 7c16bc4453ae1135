"""Equal forms of torch's functions, for those whose own derivatives do not suit flat weights or a second order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    return functional.relu6(x + 3) / 6


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """The fused one's second derivative is silently wrong."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _padded_embedding(ids: Tensor, table: Tensor, padding_idx: int, **options: Any) -> Tensor:
    """Under vmap, torch spares only the first row's padding vector from training."""
    vectors = functional.embedding(ids, table, **options)
    return vectors.where((ids != padding_idx % len(table))[..., None], vectors.detach())


_STAND_INS: dict[Any, Callable[..., Tensor]] = {functional.hardsigmoid: _hardsigmoid, torch._weight_norm: _weight_norm}


class StandIns(TorchFunctionMode):
    """A mode slows every call, so `needed` tells whether it has replaced any."""

    needed = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _STAND_INS:
            function, self.needed = _STAND_INS[function], True
        elif function in (functional.embedding, functional.embedding_bag) and kwargs.get("sparse"):
            kwargs, self.needed = kwargs | {"sparse": False}, True
        if function is functional.embedding and kwargs.get("padding_idx") is not None:
            function, self.needed = _padded_embedding, True
        return function(*args, **kwargs)
