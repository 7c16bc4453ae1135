"""Where metaopt keeps its files, and how it writes them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from metaopt.errors import UserError

JSON_FORMAT = 1  # Of the files that describe a run or a sweep.


def cache_dir() -> Path:
    """The writable folder for decoded data: `$METAOPT_CACHE`, else the user's cache folder."""
    return Path(os.environ.get("METAOPT_CACHE") or user_cache_path("metaopt")).expanduser()


def data_dir(chosen: str | Path | None = None) -> Path:
    """The folder of data sets, which may be read-only: the chosen one, `$METAOPT_DATA`, or one in the cache."""
    return Path(chosen or os.environ.get("METAOPT_DATA") or cache_dir() / "data").expanduser()


def refuse_newer(path: Path, found: object, known: int) -> None:
    if isinstance(found, int) and found > known:
        raise UserError(f"{path} has format {found}, and this metaopt reads format {known}. Upgrade metaopt.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch file that replaces `path` once it is whole, so a crash or a full disk damages nothing."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    with writing(path):
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """Removes what killed writers left. Nobody else may be writing in the folder."""
    for pattern in f".{'[0-9a-f]' * 32}.*", f".tmp{'[0-9A-Za-z]' * 6}":  # Ours, and those of safetensors.
        for scratch in folder.rglob(pattern):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def append(path: Path, text: str, at: int) -> int:
    """Writes after the first `at` bytes, dropping what a killed run left there, and returns the new length."""
    with writing(path), path.open("ab") as file:
        file.truncate(min(at, file.tell()))
        file.write(text.encode())
    return path.stat().st_size
