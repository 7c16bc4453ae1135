"""Reads a table of `filename,label` rows, as scripts and spreadsheets save it."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import NamedTuple

from metaopt.data.sources import Source, topmost
from metaopt.data.splits import split_named
from metaopt.errors import UserError

_COLUMNS = ("filename", "label")
_SYNONYMS = {  # In order of preference.
    "filename": ("filepath", "path", "file", "imagepath", "imagename", "image", "imageid", "id"),
    "label": ("labels", "class", "classname", "category", "target"),
    "split": ("subset", "set", "partition"),
}
_SEPARATORS = ",;\t| "


class _Row(NamedTuple):
    filename: str  # In lower case, as the label is.
    label: str
    where: str
    split: str | None


def listed_images(tables: Mapping[str, Source], files: list[Source], advice: str) -> dict[str, dict[str, list[Source]]]:
    """For each table, its images by label. A name may lack its folders or its suffix."""
    by_name = defaultdict(list)
    for file in files:
        if file.is_image:
            for name in (whole := _plain(file.name)), whole.rpartition(".")[0]:
                by_name[name].append(file)

    seen: dict[tuple[str, ...], str] = {}

    def classes(split: str, table: Source) -> dict[str, list[Source]]:
        found = defaultdict(list)
        for filename, label, where, own in sorted(_labelled(table), key=lambda row: row[:2]):
            path = PureWindowsPath(filename)  # Takes either kind of slash.
            if not (copies := by_name.get(path.name)):
                raise UserError(f"{table.location} lists {filename}, which is not in the data set's folder. {advice}")
            file = copies[0] if len(copies) == 1 else _best_fit(copies, path, label, split or own)
            if file.parts in seen:
                raise UserError(
                    f"{where}: {filename} is listed twice, first in {seen[file.parts]}. Remove one of the rows, or "
                    "give each file's folder."
                )
            seen[file.parts] = where
            found[label].append(file)
        return found

    return {key: classes(key, table) for key, table in tables.items()}


def class_splits(tables: Mapping[str | None, Source]) -> dict[str, str]:
    """Each label's split, by its table's key or a column named `split`. Empty unless the tables divide the classes."""
    try:
        rows = [row._replace(split=key or row.split) for key, table in tables.items() for row in _labelled(table)]
    except UserError:  # Any table may lie beside class folders.
        return {}
    pairs = {(row.label, row.split) for row in rows if row.split}
    if len(splits := dict(pairs)) < len(pairs) or not pairs:
        return {}
    if unnamed := [row.where for row in rows if not row.split]:
        raise UserError(f"{unnamed[0]}: the split is not train, val or test. Correct it, or rename that column.")
    return splits if {"train", "test"} <= {*splits.values()} else {}


def _best_fit(copies: list[Source], path: PureWindowsPath, label: str, split: str | None) -> Source:
    """Of files with one name, the one whose folders agree best with the listed path, then the label, then the split."""

    def fit(file: Source) -> tuple[int, bool, bool]:
        folders = [_plain(part) for part in reversed(file.parts[:-1])]
        agree = [a == b for a, b in zip(folders, reversed(path.parts[:-1]), strict=False)]
        named = {split_named(word) for word in re.findall("[a-z]+", " ".join(folders))} - {None}
        return [*agree, False].index(False), label in folders, split in named

    best = max(map(fit, copies))
    return topmost([file for file in copies if fit(file) == best])


def _labelled(table: Source) -> list[_Row]:
    labels = []
    for line, cells in _rows(table):
        filename, label, where = cells.get("filename", ""), cells.get("label", ""), f"{table.location}, line {line}"
        if not filename or not label or _is_cut_off(label, filename):
            raise UserError(
                f"{where}: the row is incomplete (filename {filename!r}, label {label!r}). "
                "Complete or remove it; if the file is cut off, fetch it again."
            )
        labels.append(_Row(filename, label, where, split_named(cells.get("split", ""))))
    if not labels:
        raise table.unreadable("it lists no images")
    return labels


def _is_cut_off(label: str, filename: str) -> bool:
    """Whether the label is only the start of the WordNet id that opens the file name."""
    wordnet_id = re.match(r"n\d{8}", filename)
    return wordnet_id is not None and wordnet_id[0][:-1].startswith(label)


def _rows(table: Source) -> Iterator[tuple[int, dict[str, str]]]:
    lines = table.lines()
    try:
        start, separator, header = _find_header(lines, table)
        for number, line in enumerate(lines[start:], start + 1):
            cells = _cells(line, separator)
            if any(cells) and not line.startswith("#") and _column_names(cells) != header:
                yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise table.unreadable(error) from error


def _find_header(lines: list[str], table: Source) -> tuple[int, str, list[str]]:
    """The header is the first line to name both columns, and so it also tells the separator."""
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            header = _column_names(_cells(line, separator))
            if all(header.count(column) == 1 for column in _COLUMNS):
                return number, separator, header
    raise UserError(
        f"{table.location} has no header line with the columns filename and label, once each. Add one; "
        "if the file is a cut-off download or a saved web page, fetch it again."
    )


def _cells(line: str, separator: str) -> list[str]:
    return [_plain(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _column_names(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\W_]", "", cell) for cell in cells]
    for column, synonyms in _SYNONYMS.items():
        if found := [name for name in (column, *synonyms) if name in names]:
            names[names.index(found[0])] = column
    return names


def _plain(text: str) -> str:
    """One form for the letter cases, spaces and accents that look alike."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())
