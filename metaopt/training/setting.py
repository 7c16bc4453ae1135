"""What a run from Python was started with, so that its folder cannot be taken up by another experiment."""

import inspect
import json
import math
from pathlib import Path
from typing import Any

import torch

from metaopt.draws import Draws, seeded
from metaopt.errors import UserError
from metaopt.optimizers.base import Rule
from metaopt.tasks.base import Task

_Plain = int | float | str | None
BUDGET = "trainer.updates", "trainer.minutes"
_FREE_TO_CHANGE = *BUDGET, "trainer.log_every", "trainer.save_seconds"


def described(**parts: Any) -> dict[str, Any]:
    """The plain values in dicts, and the arguments that objects have kept, by dotted names."""
    return json.loads(json.dumps(dict(pair for name, x in parts.items() for pair in _plain(name, _fields(x)))))


@torch.no_grad()
def probe(task: Task) -> dict[str, float]:
    """The loss of one fixed problem at random weights, which tells of a change to a function or to a layer."""
    draws = Draws.of(0, "probe", range(1), task.device)
    with seeded(0, task.device):
        params = task.initial_params(draws) + 0.1 * draws.normal(task.layout.size).to(task.dtype)
        loss, _ = task.loss(params, task.buffers_for(draws), task.batch(task.sample(draws, "train"), 0))
    return {f"loss_on_{task.device.type}": loss.item()}  # Dropout differs between devices.


def _fields(x: Any) -> dict[str, Any]:
    if isinstance(x, dict):
        return x
    arguments = {name for kind in type(x).__mro__ for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    arguments |= {"fingerprint", *getattr(x, "__dataclass_fields__", ())}
    return {"class": type(x).__name__} | {name: value for name, value in vars(x).items() if name in arguments}


def _plain(name: str, x: Any) -> list[tuple[str, Any]]:
    if isinstance(x, dict | Task | Rule):
        return [pair for key, value in _fields(x).items() for pair in _plain(f"{name}.{key}", value)]
    if isinstance(x, list | tuple):
        return [(name, [item if isinstance(item, _Plain) else dict(_plain("item", item)) for item in x])]
    return [(name, x)] if isinstance(x, _Plain) else []


def _same(name: str, old: Any, new: Any) -> bool:
    """Another CPU rounds a probe differently."""
    return repr(old) == repr(new) or (name.startswith("fixed_problem.") and math.isclose(old, new, rel_tol=5e-3))


def check_same(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Names that only one of them has are passed over, since another release may describe more."""
    for name in old:
        if name in new and name not in _FREE_TO_CHANGE and not _same(name, old[name], new[name]):
            raise UserError(
                f"{folder} holds a run with {name}={old[name]}, and now it is {new[name]}. "
                "Choose another folder, or delete that one to train from the beginning."
            )
