"""The three splits: how folders and files name them, and what must hold between them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from pathlib import Path

from metaopt.data.sources import Source, topmost
from metaopt.errors import UserError

SPLITS = ("train", "validation", "test")
_SPELLINGS = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}


def split_named(name: str) -> str | None:
    split = _SPELLINGS.get(name.lower(), name.lower())
    return split if split in SPLITS else None


def split_files(files: Iterable[Source], suffix: str, prefix: str = "") -> dict[str, Source]:
    """The file named prefix + split + suffix, for each split that has one."""
    copies = defaultdict(list)
    for file in files:
        framed = file.name.startswith(prefix) and file.name.endswith(suffix)
        if framed and (split := split_named(file.name[len(prefix) : -len(suffix)])):
            copies[split].append(file)
    return {split: topmost(found) for split, found in copies.items()}


def class_folders(files: Iterable[Source]) -> dict[str, dict[str, list[Source]]]:
    """The images that lie in `<split>/<class>/` at any depth, by split and class."""
    copies = defaultdict(list)
    for file in files:
        if file.is_image and len(file.parts) >= 3 and (split := split_named(file.parts[-3])):
            copies[split, file.parts[-2], file.parts[-1]].append(file)
    splits: dict[str, dict[str, list[Source]]] = {}
    for (split, name, _), found in copies.items():
        splits.setdefault(split, {}).setdefault(name, []).append(topmost(found))
    return splits


def missing_splits(found: Collection[str]) -> str:
    return " and ".join(split for split in SPLITS if split not in found)


def check_disjoint(splits: Mapping[str, Collection[str]], root: Path | str) -> None:
    """Names that differ only in letter case or outer spaces are one class."""
    names = {split: {name.strip().casefold(): name for name in splits[split]} for split in SPLITS}
    for first, second in combinations(SPLITS, 2):
        if shared := sorted(name for key, name in names[first].items() if key in names[second]):
            raise UserError(
                f"The {first} and {second} splits in {root} share classes ({len(shared)}, such as {shared[0]}). "
                "Few-shot learning is judged on unseen classes: put each class in one split only."
            )
