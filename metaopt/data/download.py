"""Fetches a data set's file, whole or not at all."""

from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from metaopt.errors import UserError


def download(urls: Sequence[str], target: Path, md5: str) -> None:
    """Tries each mirror in turn. Jobs that start together wait for one of them."""
    from torchvision.datasets import utils  # Importing torchvision takes longer than loading a data set.

    for url in urls:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with (
                FileLock(target.parent / ".download.lock"),
                TemporaryDirectory(prefix=".", dir=target.parent) as scratch,
            ):
                if not target.exists():
                    utils.download_url(url, scratch, target.name, md5)
                    Path(scratch, target.name).replace(target)
            return
        except (OSError, HTTPException, RuntimeError) as error:
            failure = error
    raise UserError(
        f"Cannot download {url} ({failure}). Save it as {target}, "
        "or set data_dir or METAOPT_DATA to a folder that holds the data set."
    ) from failure
