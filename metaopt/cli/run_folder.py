"""A run's folder: claiming it, and what is recorded in it."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from metaopt.cli.composing import flattened
from metaopt.errors import UserError
from metaopt.files import write_text, writing

FORMAT = 1
_FREE_TO_CHANGE = (
    *(
        "resume",
        "run_dir",
        "device",
        "threads",
        "data_dir",
        "task.data_dir",
        "task.root",
        "logger",
        "trainer.save_seconds",
    ),
)


def fresh_name() -> Path:
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")


def write_json(path: Path, contents: dict[str, Any], indent: int | None = 2) -> None:
    write_text(path, json.dumps({"format": FORMAT} | contents, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        newer = contents["format"] > FORMAT
        for key in () if newer else keys:
            contents[key]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged. Name the folder of a run or a sweep, or start anew.") from error
    if newer:
        raise UserError(f"{path} has format {contents['format']}, which is newer than this metaopt. Upgrade it.")
    return contents


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / "run.json", "id", "command", "choices", "config", "data")


def check_unused(folder: Path) -> None:
    with writing(folder):
        used = folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir())
    if used:
        raise UserError(f"{folder} is not empty. Choose another run_dir, or go on with a run there: resume={folder}")


def check_same(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuses to go on with other settings or other data."""
    was, now = flattened(old["config"]), flattened(json.loads(json.dumps(new["config"])))
    for key in was:
        if was[key] != now.get(key) and key not in _FREE_TO_CHANGE and not key.startswith("logger."):
            raise UserError(
                f"{folder} ran with {key}={was[key]}, and now it is {now.get(key)}. Resume it with its own settings, "
                f"or start a new run from its weights: init_from={folder / 'best.safetensors'}"
            )
    if new["data"] and old["data"] != new["data"]:
        raise UserError(f"{folder} ran on other data than is there now. Restore the data, or start a new run.")


@contextmanager
def claimed(folder: Path, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Holds the folder for one process, and yields the record of the run in it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock", blocking=False).acquire()
        except Timeout as error:
            raise UserError(
                f"Another process is running in {folder}. Wait for it, or choose another run_dir."
            ) from error
    with lock:
        if not (folder / "run.json").exists():
            write_json(folder / "run.json", record | {"id": secrets.token_hex(6)})
        record = read_record(folder)
        write_text(folder / "config.yaml", yaml.safe_dump(record["config"], sort_keys=False))
        yield record
