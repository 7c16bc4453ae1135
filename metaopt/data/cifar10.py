"""CIFAR-10 (Krizhevsky, 2009), from its pickled batches or from class folders."""

import logging
import re
from functools import partial
from pathlib import Path

import numpy as np

from metaopt.data.cache import Classes, ClassImages, cached, decoders
from metaopt.data.download import download
from metaopt.data.images import ImageFormat
from metaopt.data.labelled import CLASSES, Labelled
from metaopt.data.pickles import read_pickle
from metaopt.data.sources import IMAGE_SUFFIXES, Folder, Source
from metaopt.data.splits import class_folders
from metaopt.errors import UserError

_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_ARCHIVE = "cifar-10-python.tar.gz"
_FORMAT = ImageFormat(32, channels=3)
_IMAGES = 60_000
_ONE_IN = 5  # Of the training images, for validation.

Splits = dict[str, Labelled]


def load_cifar10(data_dir: Path) -> Splits:
    """Takes all six batches, or else whichever of class folders and fewer batches has more images."""
    named = (x for x in sorted(data_dir.glob("*")) if re.match(r"cifar[-_ ]?10(?!0)", x.name, re.IGNORECASE))
    roots = [*filter(Path.is_dir, named), data_dir]
    batches = max(map(_find_batches, [*roots, *(root / "cifar-10-batches-py" for root in roots)]), key=len)
    folder = next((root for root in roots if _has_class_folders(root)), None)
    if not batches and not folder:
        from torchvision.datasets import CIFAR10

        download([CIFAR10.url], data_dir / _ARCHIVE, CIFAR10.tgz_md5)
        batches = _find_batches(data_dir)
    editions = {}
    if folder and len(batches) < len(_BATCHES):
        editions[f"the class folders in {folder}"] = _read_folders(folder)
    if not editions or (_count(*editions.values()) < _IMAGES and _is_usable(batches)):
        editions["the pickled batches"] = _read_batches(batches, data_dir)
    source, splits = max(editions.items(), key=lambda edition: _count(edition[1]))
    if _count(splits) < _IMAGES:
        _warn(f"CIFAR-10 is partial: {source} hold {_count(splits):,} of its {_IMAGES:,} images.")
    elif 0 < len(batches) < len(_BATCHES):
        _warn(f"CIFAR-10's pickled batches are partial, so {source} are used.")
    return splits


def _warn(text: str) -> None:
    logging.getLogger(__name__).warning(text)


def _count(splits: Splits) -> int:
    return sum(len(split.labels) for split in splits.values())


def _find_batches(root: Path) -> dict[str, Source]:
    found = {name: Source.at(root / name) for name in _BATCHES if (root / name).is_file()}
    unpacked = all((root / "cifar-10-batches-py" / name).is_file() for name in _BATCHES)
    if len(found) < len(_BATCHES) and not unpacked and (root / _ARCHIVE).is_file():
        return {file.name: file for file in Source.at(root / _ARCHIVE).untarred(_BATCHES)}
    return found


def _is_usable(batches: dict[str, Source]) -> bool:
    return "test_batch" in batches and len(batches) > 1


def _read_batches(batches: dict[str, Source], data_dir: Path) -> Splits:
    if not _is_usable(batches):
        missing = ", ".join(name for name in _BATCHES if name not in batches)
        raise UserError(f"The CIFAR-10 in {data_dir} lacks {missing}. Add them, or delete the rest to download it.")
    *train, test = (_read_batch(batches[name]) for name in _BATCHES if name in batches)
    return Labelled(*map(np.concatenate, zip(*train, strict=True))).hold_out(_ONE_IN) | {"test": test}


def _read_batch(file: Source) -> Labelled:
    content = read_pickle(file)
    try:
        entries = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
        planes, labels = np.asarray(entries["data"]), np.asarray(entries["labels"])
        if planes.dtype != np.uint8 or labels.ndim != 1 or len(labels) < 2 or not np.isin(labels, range(CLASSES)).all():
            raise ValueError("its pixels are not bytes, or its labels are not 0 to 9")
        images = planes.reshape(len(labels), 3, _FORMAT.size, _FORMAT.size).transpose(0, 2, 3, 1)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{file.location} is not a batch of CIFAR-10 ({error!r}). Fetch it again.") from error
    return Labelled(images.copy(), labels.astype(np.uint8))


def _has_class_folders(root: Path) -> bool:
    """The name of a class tells unpacked CIFAR-10 from other data sets."""
    return any(root.glob("train.tar.gz")) or any(root.glob("train.zip")) or (root / "train" / "automobile").is_dir()


def _read_folders(root: Path) -> Splits:
    folder = Folder(root, (*IMAGE_SUFFIXES, ".zip", ".tar.gz"))
    splits = cached("cifar10", folder, _FORMAT, partial(_plan, root), disjoint=False)
    return {name: _interleaved(split) for name, split in splits.items()}


def _plan(root: Path, files: list[Source]) -> dict[str, Classes]:
    """The official labels number the class names in alphabetical order, as the cache does."""
    folders = class_folders(files)
    train, test = folders.get("train", {}), folders.get("test", {})
    if len(train) != CLASSES or train.keys() != test.keys() or min(map(len, train.values())) < 2:
        raise UserError(
            f"{root} has {len(train)} class folders in train and {len(test)} in test. CIFAR-10 needs the same "
            f"{CLASSES} in both, with at least two training images each. Fetch it again, or remove it."
        )
    held = {name: max(len(images) // _ONE_IN, 1) for name, images in train.items()}
    kept = {name: images[: -held[name]] for name, images in train.items()}
    validation = {name: images[-held[name] :] for name, images in train.items()}
    return decoders({"train": kept, "validation": validation, "test": test}, _FORMAT)


def _interleaved(split: ClassImages) -> Labelled:
    """Classes take turns, so that the first images stand for the whole split."""
    order = np.concatenate([np.arange(count) for count in split.counts]).argsort(kind="stable")
    return Labelled(np.asarray(split.images)[order], np.arange(CLASSES, dtype=np.uint8).repeat(split.counts)[order])
