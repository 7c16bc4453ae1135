"""Lets a caller see every inner step, whatever takes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_CALLBACKS = ContextVar[tuple[Callable[..., Any], ...]]("callbacks", default=())


@contextmanager
def on_each_step(*callbacks: Callable[..., Any]) -> Iterator[None]:
    """Calls `callback(rule, step)` after each `Step` of meta-training, validation, tuning and scoring.

    No gradient is recorded in a callback. A CUDA graph runs no Python, so none is used meanwhile.
    """
    token = _CALLBACKS.set(_CALLBACKS.get() + callbacks)
    try:
        yield
    finally:
        _CALLBACKS.reset(token)


def watched() -> bool:
    return bool(_CALLBACKS.get())


def announced(rule: Any, step: Any) -> Any:
    for callback in _CALLBACKS.get():
        with torch.no_grad():
            callback(rule, step)
    return step
