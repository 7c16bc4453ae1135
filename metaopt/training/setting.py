"""What a run from Python was started with, so that its folder cannot be taken up by another experiment."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from metaopt.errors import UserError

_Plain = int | float | str | None
BUDGET = "trainer.updates", "trainer.minutes"
_FREE_TO_CHANGE = *BUDGET, "trainer.log_every", "trainer.save_seconds"


def described(**parts: Any) -> dict[str, Any]:
    """The plain values in dicts and objects, by dotted names."""
    return json.loads(json.dumps(dict(pair for name, x in parts.items() for pair in _plain(name, _fields(x)))))


def _fields(x: Any) -> dict[str, Any]:
    if isinstance(x, dict):
        return x
    values = {f.name: getattr(x, f.name) for f in dataclasses.fields(x)} if dataclasses.is_dataclass(x) else vars(x)
    return {"class": type(x).__name__} | {name: value for name, value in values.items() if name[0] != "_"}


def _plain(name: str, x: Any) -> list[tuple[str, Any]]:
    if isinstance(x, dict):
        return [pair for key, value in x.items() for pair in _plain(f"{name}.{key}", value)]
    if isinstance(x, list | tuple):
        return [(name, [item if isinstance(item, _Plain) else type(item).__name__ for item in x])]
    return [(name, x)] if isinstance(x, _Plain) else []


def check_same(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Names that only one of them has are passed over, since another release may describe more."""
    for name in old:
        if name in new and name not in _FREE_TO_CHANGE and repr(old[name]) != repr(new[name]):
            raise UserError(
                f"{folder} holds a run with {name}={old[name]}, and now it is {new[name]}. "
                "Choose another folder, or delete that one to train from the beginning."
            )
