"""Decodes a data set once, into a file that is memory-mapped from then on.

The file holds the pixels of all splits, then an index in JSON, then the index's offset in 8 bytes.
The index comes last, so a file that is cut off has none.
"""

import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from metaopt.data.images import ImageFormat
from metaopt.data.sources import Folder, Source
from metaopt.data.splits import SPLITS, check_disjoint
from metaopt.errors import UserError
from metaopt.files import atomic, cache_dir

FORMAT_VERSION = 2  # Goes up whenever the same source would give another file.
MAX_BYTES = 32 * 2**30

Classes = Mapping[str, Sequence[Callable[[], np.ndarray]]]
"""For each class name, one function per image that decodes it."""


@dataclass(frozen=True)
class ClassImages:
    """One split of a data set."""

    images: np.ndarray  # uint8 [N, size, size, channels], sorted by class; writes never reach the file
    names: tuple[str, ...]
    counts: tuple[int, ...]
    fingerprint: str  # of the pixels and their grouping into classes, not of paths or dates


def cached(
    name: str,
    folder: Folder,
    image_format: ImageFormat,
    plan: Callable[[list[Source]], Mapping[str, Classes]],
    settings: object = None,
    disjoint: bool = True,
) -> dict[str, ClassImages]:
    """Loads a data set. If the cache is not current, `plan` sorts the folder's files into splits and classes.

    `settings` is whatever else the plan depends on, as JSON values. With `disjoint`, no class may lie in two splits.
    """
    folder = Folder(folder.root.resolve(), folder.suffixes)
    key = _digest([str(folder.root), image_format.shape, settings])
    path = cache_dir() / "images" / f"{name}-{image_format.size}-{key}.bin"
    stamp = _digest(folder.stamp())
    if splits := _read(path, stamp):
        return splits
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if splits := _read(path, stamp):  # Another job held the lock and did the work.
                return splits
            with folder.open() as files:
                planned = plan(files)
                if disjoint:
                    check_disjoint(planned, folder.root)
                _write(path, stamp, name, planned, image_format)
            if splits := _read(path, stamp):
                return splits
            raise OSError("the file just written cannot be mapped")
    except OSError as error:
        raise UserError(f"Cannot keep the image cache {path}: {error}. Set METAOPT_CACHE to another folder.") from error


def unpacked(path: Path, read: Callable[[], np.ndarray]) -> np.ndarray:
    """The array that `read` takes from a compressed file. A copy is kept, if the cache can be written."""
    facts, name = path.stat(), _digest(str(path.resolve()))
    copy = cache_dir() / "unpacked" / f"{name}-{_digest([FORMAT_VERSION, facts.st_size, facts.st_ctime_ns])}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(copy)
    array = read()
    with suppress(OSError, UserError):
        copy.parent.mkdir(parents=True, exist_ok=True)
        for outdated in copy.parent.glob(f"{name}-*"):
            outdated.unlink()
        with atomic(copy) as scratch:
            np.save(scratch, array)
    return array


def decoders(splits: Mapping[str, Mapping[str, list[Source]]], image_format: ImageFormat) -> dict[str, Classes]:
    """The plan for image files that are already sorted into splits and classes."""
    return {
        split: {name: [partial(image_format.decode, file) for file in files] for name, files in classes.items()}
        for split, classes in splits.items()
    }


def warn_if_unusual(name: str, splits: Mapping[str, ClassImages], classes: tuple[int, ...], per_class: int) -> None:
    """Part of a benchmark is fine to work with, but not to mistake for the whole."""
    for split, expected in zip(SPLITS, classes, strict=True):
        counts = splits[split].counts
        if counts != (per_class,) * expected:
            logging.getLogger(__name__).warning(
                f"The {split} split of {name} has {sum(counts)} images in {len(counts)} classes, not the usual "
                f"{expected} classes of {per_class}. Results are not comparable with published ones."
            )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _read(path: Path, stamp: str) -> dict[str, ClassImages] | None:
    """The cached splits, or None if the file is absent, damaged or out of date."""
    try:
        with path.open("rb") as stream:
            stream.seek(-8, os.SEEK_END)
            stream.seek(int.from_bytes(stream.read(), "little"))
            index = json.loads(stream.read()[:-8])
            if (index["version"], index["source"]) != (FORMAT_VERSION, stamp):
                return None
            images: np.ndarray = np.memmap(stream, np.uint8, mode="c", shape=tuple(index["shape"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    splits = {}
    for split, entry in index["splits"].items():
        own, images = np.split(images, [sum(entry["counts"])])
        splits[split] = ClassImages(own, tuple(entry["names"]), tuple(entry["counts"]), entry["fingerprint"])
    return splits


def _write(path: Path, stamp: str, name: str, splits: Mapping[str, Classes], image_format: ImageFormat) -> None:
    for leftover in path.parent.glob(f".*.{path.name}"):  # From a job that was killed while it decoded.
        leftover.unlink()
    shape = (sum(len(images) for classes in splits.values() for images in classes.values()), *image_format.shape)
    _check_room(path.parent, shape)
    with atomic(path) as scratch, scratch.open("wb") as stream:
        entries = {split: _write_split(stream, f"{name} {split}", splits[split], image_format) for split in SPLITS}
        index = {"version": FORMAT_VERSION, "source": stamp, "shape": shape, "splits": entries}
        stream.write(json.dumps(index).encode() + stream.tell().to_bytes(8, "little"))


def _write_split(stream: IO[bytes], title: str, classes: Classes, image_format: ImageFormat) -> dict[str, Any]:
    names = sorted(classes)
    counts = [len(classes[name]) for name in names]
    fingerprint = hashlib.sha256(json.dumps([image_format.shape, counts]).encode())
    images = [decode for name in names for decode in classes[name]]
    for decode in track(images, f"Decoding {title}", console=Console(stderr=True)):
        pixels = decode().tobytes()
        stream.write(pixels)
        fingerprint.update(pixels)
    return {"names": names, "counts": counts, "fingerprint": fingerprint.hexdigest()[:12]}


def _check_room(folder: Path, shape: tuple[int, ...]) -> None:
    needed, free = math.prod(shape), shutil.disk_usage(folder).free
    demand = f"{shape[0]:,} images of size {shape[1]} need {needed / 2**30:.1f} GiB of cache"
    if needed > MAX_BYTES:
        raise UserError(f"{demand}, and the limit is {MAX_BYTES // 2**30} GiB. Lower task.image_size.")
    if needed > free:
        raise UserError(
            f"{demand}, and {folder} has {free / 2**30:.1f} GiB free. "
            "Lower task.image_size, or set METAOPT_CACHE to a folder with more room."
        )
