"""Reads the pickled images of CIFAR-10, learn2learn and Ren et al. (2018) without running code from them.

Not even NumPy's own constructors are called: given an object dtype, they take bytes from the file for pointers.
Inert stand-ins collect the bytes instead.
"""

import pickle
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np

from metaopt.data.sources import Source
from metaopt.errors import UserError


def read_pickle(file: Source) -> Any:
    """Plain containers. `np.asarray` turns the stand-ins among them into arrays."""
    with file.open() as stream:
        try:
            return _DataUnpickler(stream, encoding="latin1").load()
        except _Forbidden as error:
            raise UserError(
                f"{file.location} asks for {error}, which is not plain data and could run code. Use another copy."
            ) from error
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise file.unreadable(error) from error


def read_pickled_classes(file: Source) -> dict[str, list[np.ndarray]]:
    """Maps each class name to its images, uint8 [height, width, 3]."""
    content = read_pickle(file)
    try:
        images = np.asarray(content["image_data"])
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
            raise ValueError(f"image_data is {images.dtype} {images.shape}")
        return {str(name): [images[row] for row in np.asarray(rows)] for name, rows in content["class_dict"].items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{file.location} is not a miniImageNet cache ({error!r}). Use a copy that holds image_data, "
            "a uint8 array N x height x width x 3, and class_dict, the row numbers of each class."
        ) from error


class _Forbidden(Exception):
    pass


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.


class _Array:
    def __init__(self, *_placeholders: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.values


def _to_bytes(data: str | bytes, _encoding: str = "latin1") -> bytes:
    """Python 2, and protocols below 3, store bytes as Latin-1 text."""
    return data.encode("latin1") if isinstance(data, str) else data


def _from_buffer(data: str | bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(_to_bytes(data), dtype.code).reshape(shape, order=order)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]  # NumPy's modules move between versions.
        if (package, name) not in _ALLOWED:
            raise _Forbidden(f"{module}.{name}")
        return _ALLOWED[package, name]


_ALLOWED = {
    ("_codecs", "encode"): _to_bytes,
    ("builtins", "list"): list,
    ("__builtin__", "list"): list,
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): defaultdict,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda dtype, data: _from_buffer(data, dtype, ()).item(),
}
