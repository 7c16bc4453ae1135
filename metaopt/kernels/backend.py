"""The switch between fused kernels and their plain definitions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from metaopt.console import console

if TYPE_CHECKING:  # The command line checks `backend` before it imports torch.
    from torch import Tensor

Backend = Literal["auto", "reference"]

_backend: ContextVar[Backend] = ContextVar("backend", default="auto")


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Inside `with backend("reference")`, everything runs in its plain PyTorch definition."""
    token = _backend.set(name)
    try:
        yield
    finally:
        _backend.reset(token)


def fusing() -> bool:
    return _backend.get() == "auto"


def fusing_on_cpu(x: "Tensor") -> bool:
    """The CPU's kernels read float32 through numpy, which forward mode, torch.func and the compiler cannot follow."""
    import torch

    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return x.is_cpu and x.dtype == torch.float32 and torch.autograd.forward_ad._current_level < 0 and fusing()


@cache
def cpu_kernel(name: str) -> ModuleType:
    """Imported on first use, since numba is slow to import. Even a repeated import statement would show in a step."""
    return import_module(f"metaopt.kernels.{name}_cpu")


def check_close(results: Iterable["Tensor"], expected: Iterable["Tensor"]) -> None:
    for got, wanted in zip(results, expected, strict=True):
        if not (got.cpu() - wanted).abs().max() <= 1e-4 * wanted.abs().max():
            raise ArithmeticError("Its results differ from the plain definition's.")


def trusted(label: str, checked: Callable[[], ModuleType]) -> ModuleType | None:
    """A Triton kernel, provided that it builds for this card and gives the right answers on it."""
    try:
        return checked()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        console.print(f"{label} runs in plain PyTorch, and so more slowly, as its Triton kernel failed. {reason}")
        return None
