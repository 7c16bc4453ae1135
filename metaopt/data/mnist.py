"""MNIST and Fashion-MNIST, from their four idx files."""

import gzip
import math
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from metaopt.data.cache import unpacked
from metaopt.data.download import download
from metaopt.data.labelled import CLASSES, Labelled
from metaopt.errors import UserError

Edition = Literal["MNIST", "FashionMNIST"]
_MOST_BYTES = 2**30


def load_mnist(data_dir: Path, edition: Edition) -> dict[str, Labelled]:
    """The last sixth of the training file, 10,000 images, is the validation split."""
    images, labels = _pair(data_dir, edition, "train")
    test = _pair(data_dir, edition, "t10k")
    if images.shape[1:] != test.images.shape[1:]:
        raise UserError(f"The training and test images in {data_dir / edition} differ in size. Fetch them again.")
    return Labelled(images, labels).hold_out(one_in=6) | {"test": test}


def _pair(data_dir: Path, edition: Edition, part: str) -> Labelled:
    paths = [_find(data_dir, edition, f"{part}-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1")]
    images, labels = _read_idx(paths[0], axes=3), _read_idx(paths[1], axes=1)
    if len(images) != len(labels) or len(labels) < 2 or labels.max() >= CLASSES:
        raise UserError(f"{paths[1]} does not hold labels 0 to 9 for the images in {paths[0]}. Fetch both again.")
    return Labelled(images, labels)


def _find(data_dir: Path, edition: Edition, name: str) -> Path:
    plain = data_dir / edition / "raw" / name
    packed = plain.with_name(f"{name}.gz")
    if not plain.exists() and not packed.exists():
        from torchvision import datasets

        source = getattr(datasets, edition)
        download([mirror + packed.name for mirror in source.mirrors], packed, dict(source.resources)[packed.name])
    return plain if plain.exists() else packed


def _read_idx(path: Path, axes: int) -> np.ndarray:
    """torchvision's reader would unpack a gzipped file beside itself, which a read-only folder forbids."""
    try:
        if path.suffix == ".gz":
            return unpacked(path, partial(_parse, gzip.open, path, axes))
        return _parse(open, path, axes)
    except (gzip.BadGzipFile, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut off ({error}). Delete it, and it is downloaded again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _parse(opened: Callable[..., Any], path: Path, axes: int) -> np.ndarray:
    with opened(path, "rb") as file:
        if file.read(4) != bytes([0, 0, 8, axes]):
            raise ValueError("it is not an idx file of the right kind")
        shape = np.frombuffer(file.read(4 * axes), ">u4", axes).tolist()
        if math.prod(shape) > _MOST_BYTES:
            raise ValueError("it claims to hold more than 1 GiB")
        return np.frombuffer(bytearray(file.read(math.prod(shape) + 1)), np.uint8).reshape(shape)
