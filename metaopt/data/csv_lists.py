"""Reads a table of `filename,label` rows, as scripts and spreadsheets save it."""

import csv
import re
from collections.abc import Iterator

from metaopt.data.sources import Source
from metaopt.errors import UserError

_COLUMNS = ("filename", "label")
_SEPARATORS = ",;\t| "


def read_labels(table: Source) -> dict[str, str]:
    """Maps each file name to its label, both in lower case."""
    labels: dict[str, str] = {}
    for line, filename, label in _rows(table):
        where = f"{table.location}, line {line}"
        if not filename or not label or _is_cut_off(label, filename):
            raise UserError(
                f"{where}: the row is incomplete (filename {filename!r}, label {label!r}). "
                "Complete or remove it; if the file is cut off, fetch it again."
            )
        if filename in labels:
            raise UserError(f"{where}: {filename} is listed twice. Remove one of the rows.")
        labels[filename] = label
    if not labels:
        raise table.unreadable("it lists no images")
    return labels


def _is_cut_off(label: str, filename: str) -> bool:
    """Whether the label is only the start of the WordNet id that opens the file name."""
    wordnet_id = re.match(r"n\d{8}", filename)
    return wordnet_id is not None and wordnet_id[0][:-1].startswith(label)


def _rows(table: Source) -> Iterator[tuple[int, str, str]]:
    lines = table.lines()
    try:
        start, separator, header = _find_header(lines, table)
        for number, line in enumerate(lines[start:], start + 1):
            cells = _cells(line, separator)
            if any(cells) and not line.startswith("#") and _column_names(cells) != header:
                row = dict(zip(header, cells, strict=False))
                yield number, row.get("filename", ""), row.get("label", "")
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
    return [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell) for cell in cells]
