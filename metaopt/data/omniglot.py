"""Omniglot (Lake et al., 2015), with the split and the rotated classes of Vinyals et al. (2016)."""

from collections.abc import Collection, Iterable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from metaopt.data.cache import Classes, ClassImages, cached, warn_if_unusual
from metaopt.data.download import download
from metaopt.data.images import ImageFormat
from metaopt.data.sources import Folder, Source, find_folder
from metaopt.data.splits import SPLITS, missing_splits, split_files
from metaopt.errors import UserError

_HALVES = ("images_background", "images_evaluation")
_VALIDATION_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_TEST_ALPHABETS = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}
_TEST_CHARACTERS = {f"Gurmukhi/character{number}" for number in range(42, 46)}


def load_omniglot(data_dir: Path, size: int) -> dict[str, ClassImages]:
    """Ink is 255 and paper 0. Each character gives four classes, named like `Hebrew/character01/rot090`."""
    image_format = ImageFormat(size, channels=1)
    root = find_folder(data_dir, name="omniglot-py", contents=r"images_(background|evaluation)(\.zip)?")
    root = root or data_dir / "omniglot-py"
    for half in _HALVES:
        if not any((root / half).glob("*")) and not (root / f"{half}.zip").exists():
            _download(root, half)
    folder = Folder(root, (".png", ".txt", ".zip"))
    splits = cached("omniglot", folder, image_format, partial(_plan, root, image_format))
    warn_if_unusual("Omniglot", splits, classes=(4 * 1028, 4 * 172, 4 * 423), per_class=20)
    return splits


def _download(root: Path, half: str) -> None:
    from torchvision.datasets import Omniglot

    download([f"{Omniglot.download_url_prefix}/{half}.zip"], root / f"{half}.zip", Omniglot.zips_md5[half])


def _plan(root: Path, image_format: ImageFormat, files: list[Source]) -> dict[str, Classes]:
    drawings = _drawings(files, root)
    lists = split_files([file for file in files if "vinyals" in file.parts], ".txt")
    if lists and (missing := missing_splits(lists)):
        raise UserError(f"{root} has Vinyals split lists, but none for {missing}. Add it, or remove the others.")

    @lru_cache(maxsize=64)  # The four rotations of a character follow each other.
    def upright(file: Source) -> np.ndarray:
        return 255 - image_format.decode(file)

    def rotated(file: Source, turns: int) -> np.ndarray:
        return np.rot90(upright(file), turns)

    def classes(split: str) -> Classes:
        characters = _listed(lists[split], drawings) if lists else [c for c in drawings if _split_of(c) == split]
        return {
            f"{character}/rot{90 * turns:03}": [partial(rotated, file, turns) for file in drawings[character]]
            for character in characters
            for turns in range(4)
        }

    return {split: classes(split) for split in SPLITS}


def _drawings(files: Iterable[Source], root: Path) -> dict[str, list[Source]]:
    """The drawings of each `alphabet/character`, each once however many copies the folder holds."""
    found: dict[str, dict[str, Source]] = {}
    for file in files:
        if file.is_image and len(file.parts) >= 4 and file.parts[-4] in _HALVES:
            found.setdefault("/".join(file.parts[-3:-1]), {})[file.name] = file
    if not found:
        raise UserError(f"{root} has no images_background/<alphabet>/<character>/*.png. Remove it to download it anew.")
    return {character: [named[name] for name in sorted(named)] for character, named in found.items()}


def _listed(split_list: Source, known: Collection[str]) -> set[str]:
    characters = {"/".join(line.strip().split("/")[:2]) for line in split_list.lines() if line.strip()}
    if not characters:
        raise split_list.unreadable("it lists no characters")
    if unknown := sorted(characters.difference(known)):
        raise UserError(
            f"{split_list.location} lists {unknown[0][:80]!r}, which is not among the images. "
            "The list or the images are incomplete: fetch them again."
        )
    return characters


def _split_of(character: str) -> str:
    """The Vinyals split, which takes whole alphabets except for Gurmukhi."""
    alphabet = character.partition("/")[0]
    if alphabet in _TEST_ALPHABETS or character in _TEST_CHARACTERS:
        return "test"
    return "validation" if alphabet in _VALIDATION_ALPHABETS else "train"
