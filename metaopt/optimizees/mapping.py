"""Runs a user's function once for each row: batched where torch can, and else in a loop."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map


class OverRows:
    """Every tensor among the arguments and results has the row axis first.

    Only the forward pass is vectorised: a second derivative through vmap(grad(...)) is wrong with batch norm.
    """

    def __init__(self) -> None:
        self.vectorises = True

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        rows = len(tree_leaves(arguments)[0])
        if rows > 1 and self.vectorises:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")  # torch loops over that one step.
                    return vmap(function, randomness="different")(*arguments)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # Recurrent layers and data-dependent branches need the loop.
                self.vectorises = False
        results = [function(*_row(arguments, row)) for row in range(rows)]
        return tree_map(lambda *parts: torch.stack(parts), *results)


def _row(tensors: Any, row: int) -> Any:
    return tree_map(lambda x: x[row], tensors)


@contextmanager
def twice_differentiable(recurrent: bool) -> Iterator[None]:
    """Turns off the fused attention and cuDNN's recurrent kernels, which have no second derivative."""
    cudnn, fast = torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()
    torch.backends.cudnn.enabled = cudnn and not recurrent
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn
        torch.backends.mha.set_fastpath_enabled(fast)
