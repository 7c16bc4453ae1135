"""The files of a data set, whether they lie on disk or in archives."""

import os
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO
from zipfile import BadZipFile, ZipFile

from metaopt.errors import UserError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MOST_TAR_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class Source:
    """One file. `parts` is its path below the data set's folder, as if every archive were unpacked where it lies."""

    parts: tuple[str, ...]
    location: str
    opener: Callable[[], IO[bytes]]

    @classmethod
    def at(cls, path: Path, root: Path | None = None) -> "Source":
        return cls(path.parts[len((root or path.parent).parts) :], str(path), lambda: path.open("rb"))

    @property
    def name(self) -> str:
        return self.parts[-1].lower()

    @property
    def is_image(self) -> bool:
        return self.name.endswith(IMAGE_SUFFIXES)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.opener() as stream:
                yield stream
        except (OSError, EOFError, BadZipFile, tarfile.TarError, zlib.error, RuntimeError) as error:
            raise self.unreadable(error) from error

    def unreadable(self, cause: object) -> UserError:
        return UserError(
            f"Cannot read {self.location}: {cause}. "
            "It may be a cut-off download, or a web page saved under this name. Fetch it again, or remove it."
        )

    def untarred(self, suffixes: tuple[str, ...]) -> Iterator["Source"]:
        """A compressed tar can only be read from front to back, so its members are held in memory."""
        with self.open() as stream, tarfile.open(fileobj=stream) as archive:
            for member in archive:
                if member.offset_data + member.size > _MOST_TAR_BYTES:
                    raise UserError(f"{self.location} holds more than 1 GiB. Unpack it, and remove the archive.")
                wanted = member.isfile() and _belongs(member.name, suffixes)
                if wanted and (content := archive.extractfile(member)):
                    yield self.member(member.name, partial(BytesIO, content.read()))

    def member(self, name: str, opener: Callable[[], IO[bytes]]) -> "Source":
        return Source(self.parts[:-1] + PurePosixPath(name).parts, f"{name} in {self.location}", opener)

    def lines(self) -> list[str]:
        with self.open() as stream:
            try:
                return stream.read().decode("utf-8-sig").splitlines(keepends=True)
            except UnicodeDecodeError as error:
                raise UserError(f"{self.location} is not UTF-8 text. Save it as UTF-8, or fetch it again.") from error


@dataclass(frozen=True)
class Folder:
    """A data set's folder. Only the visible files with one of these suffixes belong to the set."""

    root: Path
    suffixes: tuple[str, ...]

    def stamp(self) -> list[tuple[str, int, int]]:
        """Changes when a file is added, removed, renamed or written. It opens no file, so it is cheap."""
        return [(path, status.st_size, status.st_mtime_ns) for path, status in self._walk(str(self.root))]

    @contextmanager
    def open(self) -> Iterator[list[Source]]:
        """Lists the files in a fixed order. An unpacked file stands for its copy in an archive."""
        with ExitStack() as archives:
            on_disk = [Source.at(Path(path), self.root) for path, _ in self._walk(str(self.root))]
            zipped = [m for file in on_disk if file.name.endswith(".zip") for m in self._members(file, archives)]
            tarred = [m for file in on_disk if file.name.endswith(".tar.gz") for m in file.untarred(self.suffixes)]
            by_path = {file.parts: file for file in tarred + zipped + on_disk}
            yield [by_path[parts] for parts in sorted(by_path)]

    def _members(self, file: Source, archives: ExitStack) -> Iterator[Source]:
        try:
            archive = archives.enter_context(ZipFile(file.location))
        except (OSError, BadZipFile) as error:
            raise file.unreadable(error) from error
        for member in archive.namelist():
            if _belongs(member, self.suffixes):
                yield file.member(member, partial(archive.open, member))

    def _walk(self, folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, os.stat_result]]:
        real = os.path.realpath(folder)
        if real in ancestors:  # A link back up the tree.
            return
        try:
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if _is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    yield from self._walk(entry.path, (*ancestors, real))
                elif entry.name.lower().endswith(self.suffixes):
                    yield entry.path, entry.stat()
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions."
            ) from error


def _belongs(member: str, suffixes: tuple[str, ...]) -> bool:
    return member.lower().endswith(suffixes) and not any(map(_is_hidden, PurePosixPath(member).parts))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_folder(data_dir: Path, name: str, contents: str) -> Path | None:
    """The subfolder that matches the pattern `name`, or else `data_dir` itself if an entry matches `contents`."""
    entries = sorted(data_dir.glob("*"))
    for entry in entries:
        if re.fullmatch(name, entry.name, re.IGNORECASE) and any(entry.glob("*")):
            return entry
    return data_dir if any(re.fullmatch(contents, entry.name, re.IGNORECASE) for entry in entries) else None


def topmost(copies: Collection[Source]) -> Source:
    """Of files that could play the same part, the one nearest the data set's folder. A tie is the user's to settle."""
    first, *others = sorted(copies, key=lambda file: len(file.parts))
    if others and len(others[0].parts) == len(first.parts):
        raise UserError(f"Cannot choose between {first.location} and {others[0].location}. Move one of them away.")
    return first
