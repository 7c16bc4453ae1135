"""A few thousand pictures without labels: a sample of miniImageNet, or of anyone's folder."""

import hashlib
import os
from collections.abc import Mapping
from itertools import islice, zip_longest
from pathlib import Path

from metaopt.data import miniimagenet
from metaopt.data.cache import Classes, ClassImages, cached, decoders
from metaopt.data.images import ImageFormat
from metaopt.data.sources import IMAGE_SUFFIXES, Folder, Source
from metaopt.errors import UserError

_COUNTS = {"train": 1800, "validation": 20, "test": 100}


def load_photographs(root: Path | None, data_dir: Path, size: int) -> dict[str, ClassImages]:
    """Each split is one class. Only the pictures that are kept are decoded."""
    image_format = ImageFormat(size, channels=3)
    if root and not root.is_dir():
        raise UserError(f"{root} is not a folder. Set task.root to a folder of images.")
    folder = Folder(root, IMAGE_SUFFIXES) if root else miniimagenet.find(data_dir)

    def plan(files: list[Source]) -> Mapping[str, Classes]:
        if root:
            return decoders(_divided(files, root), image_format)
        splits = miniimagenet.plan(folder.root, image_format, files)
        return {split: {split: _from_each_in_turn(splits[split], count)} for split, count in _COUNTS.items()}

    return cached("photographs", folder, image_format, plan, settings=root is None)


def _from_each_in_turn(classes: Classes, count: int) -> list:
    turns = zip_longest(*(classes[name] for name in sorted(classes)))
    return list(islice((image for turn in turns for image in turn if image), count))


def _divided(files: list[Source], root: Path) -> dict[str, dict[str, list[Source]]]:
    """A hash of the paths mixes the subfolders. Too few pictures are shared out in proportion."""
    if len(files) < len(_COUNTS):
        raise UserError(f"{root} has {len(files)} images ({' '.join(IMAGE_SUFFIXES)}). Add some: each split needs one.")
    order = iter(sorted(files, key=lambda file: hashlib.sha256(os.fsencode("/".join(file.parts))).digest()))
    share = min(len(files) / sum(_COUNTS.values()), 1)
    counts = {split: max(round(share * _COUNTS[split]), 1) for split in ("test", "validation")}
    return {
        split: {split: list(islice(order, count))} for split, count in (counts | {"train": _COUNTS["train"]}).items()
    }
