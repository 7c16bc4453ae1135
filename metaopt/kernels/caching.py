"""Keeps compiled kernels on disk, with two changes to numba's own cache."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


@cache
def _sources() -> bytes:
    """Of all files that a kernel may call into."""
    folder = Path(__file__).parent
    paths = [*sorted(folder.glob("*.py")), folder.parent / "draws.py"]
    return hashlib.blake2b(b"".join(map(Path.read_bytes, paths))).digest()


class _Cache(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """numba watches only a kernel's own file, and would run old code after a change to one that it calls."""
        return *super()._index_key(sig, codegen), _sources()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba would first import all that it can compile, which takes half a second. Loading needs none of it."""
        rtsys.initialize(target_context)
        with patch.object(target_context, "refresh"):
            return super().load_overload(sig, target_context)


def cached(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compiles a function that Python calls."""
    kernel: Any = numba.njit(error_model="numpy", parallel=parallel, no_cfunc_wrapper=True)(function)
    kernel._cache = _Cache(function)
    return kernel
