"""Anyone's images, in one folder per class or listed in CSV files."""

import hashlib
import logging
import math
import os
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from metaopt.data.cache import Classes, ClassImages, cached, decoders
from metaopt.data.csv_lists import class_splits, listed_images
from metaopt.data.images import ImageFormat
from metaopt.data.sources import IMAGE_SUFFIXES, Folder, Source
from metaopt.data.splits import SPLITS, missing_splits, split_files, split_named
from metaopt.errors import UserError

_LAYOUTS = (
    "Set task.root to a folder that holds <class>/<image>, {train,val,test}/<class>/<image>, or images beside one "
    "CSV or {train,val,test}.csv with the columns filename and label."
)
_FEWEST_CLASSES = 6  # Two for each split. Fewer folders beside split CSVs are not classes.
_UNREAD = ".avif", ".heic", ".heif"

Sorted = dict[str, list[Source]]  # By class.


def load_image_folder(
    root: Path, size: int, channels: int = 3, fractions: tuple[float, float, float] = (0.64, 0.16, 0.2)
) -> dict[str, ClassImages]:
    """Classes that the folders or CSVs give no split are divided among the splits by `fractions`."""
    image_format = ImageFormat(size, channels)
    if len(fractions) != len(SPLITS) or min(fractions) < 0 or not math.isclose(sum(fractions), 1):
        raise UserError(f"The split fractions are {fractions}. Give three that are not negative and add up to 1.")
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. {_LAYOUTS}")

    def plan(files: list[Source]) -> dict[str, Classes]:
        if unread := [file for file in files if file.name.endswith(_UNREAD)]:
            logging.getLogger(__name__).warning(
                f"{len(unread)} images such as {unread[0].location} are skipped. Convert them to JPEG or PNG."
            )
        files = [file for file in files if not file.name.endswith(_UNREAD)]
        return decoders(_completed(_given_splits(files, root), fractions, root), image_format)

    return cached(
        "image_folder", Folder(root, (*IMAGE_SUFFIXES, *_UNREAD, ".csv")), image_format, plan, list(fractions)
    )


def _given_splits(files: list[Source], root: Path) -> Mapping[Any, Sorted]:
    """Classes that are not divided among splits have the key None."""
    images, tables = [file for file in files if file.is_image], [file for file in files if not file.is_image]
    folders = _by_folder(images, depth=0)
    splits = _own_splits(folders)
    named: dict[Any, Source] = split_files(tables, ".csv")
    classless = splits == {} or (splits is None and len(folders) < (_FEWEST_CLASSES if named else 2))
    lists = named or ({None: tables[0]} if len(tables) == 1 else {})
    in_folders = any(len(classes) > 1 for classes in (splits or {}).values())  # Unpacking often leaves train/train/.
    own = {} if in_folders else class_splits(lists)
    if lists and (classless or own):
        listed = listed_images(lists, images, "Add the image, or remove the row.")
        if named or not own:
            return listed
        (classes,) = listed.values()
        return {split: {name: x for name, x in classes.items() if own[name] == split} for split in {*own.values()}}
    if splits is not None:
        return splits
    if len(folders) == 1 and all(len(file.parts) > 2 for file in images):  # An archive's own top folder.
        return _given_splits([replace(file, parts=file.parts[1:]) for file in images], root)
    if not folders:
        raise UserError(f"{root} has no class folders with images ({' '.join(IMAGE_SUFFIXES)}). {_LAYOUTS}")
    return {None: folders}


def _completed(given: Mapping[Any, Sorted], fractions: tuple[float, float, float], root: Path) -> Mapping[str, Sorted]:
    """Beside a test split alone, the validation classes come out of the training ones."""
    if None in given:
        return _divide(given[None], fractions)
    if given.keys() == {"train", "test"} and len(given["train"]) > 1:
        share = fractions[1] / (fractions[0] + fractions[1])
        return _divide(given["train"], (1 - share, share, 0)) | {"test": given["test"]}
    if missing := missing_splits(given):
        raise UserError(f"{root} is divided into splits, but has no class folders for {missing}. {_LAYOUTS}")
    return given


def _by_folder(files: Iterable[Source], depth: int) -> dict[str, list[Source]]:
    folders: dict[str, list[Source]] = {}
    for file in files:
        if len(file.parts) > depth + 1:
            # macOS may store an accent apart from its letter, which would move the class to another split.
            folders.setdefault(unicodedata.normalize("NFC", file.parts[depth]), []).append(file)
    return folders


def _own_splits(folders: Sorted) -> dict[Any, Sorted] | None:
    named: dict[str, list[Source]] = {}
    for name, files in folders.items():
        if split := split_named(name):
            named.setdefault(split, []).extend(files)
    if not named or len(named) < min(2, len(folders)):  # One "train" among other folders is a class of vehicles.
        return None
    return {split: classes for split, files in named.items() if (classes := _by_folder(files, depth=1))}


def _divide(classes: Sorted, fractions: Iterable[float]) -> dict[str, Sorted]:
    """Orders by a hash of the name: alphabetical order would put related classes in the same split."""
    order = sorted(classes, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    cuts = [round(share * len(order)) for share in accumulate(fractions, initial=0.0)]
    parts = zip(SPLITS, pairwise(cuts), strict=True)
    return {split: {name: classes[name] for name in order[start:end]} for split, (start, end) in parts}
