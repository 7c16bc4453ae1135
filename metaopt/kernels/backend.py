"""The switch between fused kernels and their plain definitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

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
