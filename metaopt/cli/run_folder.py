"""A run's folder: claiming it, and what is recorded in it."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from metaopt.errors import UserError
from metaopt.files import JSON_FORMAT, refuse_newer, remove_scratch, write_text, writing
from metaopt.reporting.keys import flattened

ENDED = "finished", "diverged"
_PLACES = "resume", "run_dir", "data_dir", "task.data_dir", "task.root", "row.folder"
_RECORDS = "logger", "trainer.save_seconds", "evaluation.curve_tasks", "row.budget"
_FREE_TO_CHANGE = (*_PLACES, *_RECORDS, "device", "threads")


class Clash(UserError):
    """The folder belongs to other settings, other data or another process. It stops a whole sweep."""


def free_to_change(key: str) -> bool:
    """Whether a run may be resumed with another value."""
    return key in _FREE_TO_CHANGE or key.startswith("logger.")


def fresh_name() -> Path:
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")


def write_json(path: Path, contents: dict[str, Any], indent: int | None = 2) -> None:
    write_text(path, json.dumps({"format": JSON_FORMAT} | contents, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path, **kinds: Any) -> dict[str, Any]:
    """`kinds` are the keys that must be there, with their types."""
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        refuse_newer(path, contents["format"], JSON_FORMAT)
        if not all(isinstance(contents[key], kind) for key, kind in kinds.items()):
            raise TypeError
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged. Name the folder of a run or a sweep, or start anew.") from error
    return contents


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / "run.json", id=str, command=str, choices=dict, config=dict, data=str | None)


def status_of(folder: Path) -> str | None:
    path = folder / "result.json"
    return read_json(path, status=str)["status"] if path.exists() else None


def check_unused(folder: Path) -> None:
    with writing(folder):
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} if folder.exists() else set()
    if names:
        resume = f", or go on with what is there: resume={folder}" if names & {"run.json", "sweep.json"} else "."
        raise Clash(f"{folder} is not empty. Choose another run_dir{resume}")


def check_command(folder: Path, old: str, new: str) -> None:
    if old != new:
        raise Clash(f"{folder} was made by `metaopt {old}`. Resume it with that command.")


def check_same(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuses to go on with another command, other settings or other data."""
    check_command(folder, old["command"], new["command"])
    was, now = _comparable(old["config"]), _comparable(new["config"])
    for key in was:
        if was[key] != now.get(key) and not free_to_change(key):
            weights = f" from its weights: init_from={folder}" if (folder / "best.safetensors").exists() else "."
            raise Clash(
                f"{folder} ran with {key}={was[key]}, and now it is {now.get(key)}. "
                f"Resume it with its own settings, or start a new run{weights}"
            )
    if old["data"] and new["data"] and old["data"] != new["data"]:
        raise Clash(f"{folder} ran on other data than is there now. Restore the data, or start a new run.")


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    """As JSON holds it. A paper's folder may have moved, so a path to another of its runs reads @run."""
    text = json.dumps(config)
    if folder := config.get("row", {}).get("folder"):
        text = text.replace(json.dumps(f"{folder}{os.sep}")[:-1], '"@')
    return flattened(json.loads(text))


@contextmanager
def claimed(folder: Path, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Holds the folder for one process, and yields the record of the run in it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock", blocking=False).acquire()
        except Timeout as error:
            raise Clash(f"Another process is running in {folder}. Wait for it, or choose another run_dir.") from error
    with lock:
        remove_scratch(folder)
        old = read_record(folder) if (folder / "run.json").exists() else record | {"id": secrets.token_hex(6)}
        check_same(folder, old, record)  # Another process may have come and gone since the first look.
        devices = list(dict.fromkeys([*old.get("devices", []), *record["devices"]]))
        data = old["data"] or record["data"]  # A job may have failed for want of its data.
        record = old | {"data": data, "devices": devices}
        write_json(folder / "run.json", record)
        write_text(folder / "config.yaml", yaml.safe_dump(record["config"], sort_keys=False))
        yield record
