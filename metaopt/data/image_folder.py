"""Anyone's images, in one folder per class."""

import hashlib
import math
import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path

from metaopt.data.cache import Classes, ClassImages, cached, decoders
from metaopt.data.images import ImageFormat
from metaopt.data.sources import IMAGE_SUFFIXES, Folder, Source
from metaopt.data.splits import SPLITS, missing_splits, split_named
from metaopt.errors import UserError

_LAYOUTS = "Set task.root to a folder that holds <class>/<image>, or {train,val,test}/<class>/<image>."


def load_image_folder(
    root: Path, size: int, channels: int = 3, fractions: tuple[float, float, float] = (0.64, 0.16, 0.2)
) -> dict[str, ClassImages]:
    """Reads `root/<split>/<class>/`, or `root/<class>/` with the classes divided among the splits by `fractions`."""
    image_format = ImageFormat(size, channels)
    if len(fractions) != len(SPLITS) or min(fractions) < 0 or not math.isclose(sum(fractions), 1):
        raise UserError(f"The split fractions are {fractions}. Give three that are not negative and add up to 1.")
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. {_LAYOUTS}")

    def plan(files: list[Source]) -> dict[str, Classes]:
        folders = _by_folder(files, depth=0)
        if not folders:
            raise UserError(f"{root} has no class folders with images ({' '.join(IMAGE_SUFFIXES)}). {_LAYOUTS}")
        splits = _own_splits(folders, root) or {
            split: {name: folders[name] for name in names} for split, names in _divide(folders, fractions).items()
        }
        return decoders(splits, image_format)

    return cached("image_folder", Folder(root, IMAGE_SUFFIXES), image_format, plan, list(fractions))


def _by_folder(files: Iterable[Source], depth: int) -> dict[str, list[Source]]:
    folders: dict[str, list[Source]] = {}
    for file in files:
        if len(file.parts) > depth + 1:
            # macOS may store an accent apart from its letter, which would move the class to another split.
            folders.setdefault(unicodedata.normalize("NFC", file.parts[depth]), []).append(file)
    return folders


def _own_splits(folders: Mapping[str, list[Source]], root: Path) -> dict[str, dict[str, list[Source]]] | None:
    named: dict[str, list[Source]] = {}
    for name, files in folders.items():
        if split := split_named(name):
            named.setdefault(split, []).extend(files)
    if len(named) < min(2, len(folders)):  # One "train" among other folders is a class of vehicles.
        return None
    splits = {split: classes for split, files in named.items() if (classes := _by_folder(files, depth=1))}
    if missing := missing_splits(splits):
        raise UserError(f"{root} has split folders, but no class folders for {missing}. {_LAYOUTS}")
    return splits


def _divide(names: Collection[str], fractions: Iterable[float]) -> dict[str, list[str]]:
    """Orders by a hash of the name: alphabetical order would put related classes in the same split."""
    order = sorted(names, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    cuts = [round(share * len(order)) for share in accumulate(fractions, initial=0.0)]
    return {split: order[start:end] for split, (start, end) in zip(SPLITS, pairwise(cuts), strict=True)}
