"""Reads the files of runs and sweeps, and refuses those that are damaged or not ours."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NotRequired, Required, TypedDict

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from metaopt.errors import UserError
from metaopt.files import JSON_FORMAT, refuse_newer

Number = float | None
Numbers = list[Number]


@with_config(ConfigDict(extra="allow"))
class Score(TypedDict, total=False):
    final_loss: Number
    mean_loss: Number
    accuracy: Number
    ci95: Number
    mean_loss_ci95: Number
    gap: Number
    gap_ci95: Number
    held_out_accuracy: Number
    published: Number
    switched: Number
    tuned: dict[str, Any] | None


@with_config(ConfigDict(extra="allow"))
class Result(TypedDict, total=False):
    status: Required[Literal["finished", "diverged", "interrupted", "failed"]]
    validation: Number
    scores: dict[str, Score]
    provenance: dict[str, Any]


class Curve(TypedDict):
    mean: Numbers
    ci95: NotRequired[Numbers | None]


class Tuning(TypedDict):
    metric: str
    lr: Numbers
    value: Numbers


class Method(TypedDict, total=False):
    curves: dict[str, Curve | None] | None
    tuning: Tuning | None
    path: list[tuple[Number, Number] | None] | None


class Surface(TypedDict):
    x: list[float]
    y: list[float]
    loss: list[Numbers]


class Response(TypedDict):
    weight: int
    step: int
    gradient: Numbers
    updates: dict[str, Numbers]


class Details(TypedDict):
    methods: dict[str, Method]
    surface: NotRequired[Surface | None]
    responses: NotRequired[list[Response]]
    pictures: NotRequired[dict[str, str]]  # PNG files in base64.


class Record(TypedDict):
    id: str


class Sweep(TypedDict):
    arguments: list[str]


class Metrics(TypedDict, total=False):
    update: Number
    meta_loss: Number
    grad_norm: Number
    validation: Number


@dataclass(frozen=True)
class Run:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]

    @property
    def status(self) -> str:
        """A run with no result was killed, or is still going."""
        return self.result.get("status", "unfinished")

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        return self.result.get("scores", {})


def read_run(folder: Path) -> Run:
    path, result = folder / "config.yaml", folder / "result.json"
    try:
        config = yaml.safe_load(_read(path))
    except yaml.YAMLError as error:
        raise _damaged(path, "it is not plain YAML") from error
    if not isinstance(config, dict) or "task" not in config:
        raise _damaged(path, "it names no task")
    return Run(folder, config, _read_json(result, Result) if result.exists() else {})


def read_runs(folder: Path, names: list[str]) -> dict[str, Run]:
    """Those of the named subfolders in which a run has begun."""
    return {name: read_run(folder / name) for name in names if _is_run(folder / name)}


def read_id(folder: Path) -> str:
    return _read_json(folder / "run.json", Record)["id"]


def is_sweep(folder: Path) -> bool:
    return (folder / "sweep.json").exists()


def read_sweep(folder: Path) -> tuple[list[str], list[Run]]:
    """The sweep's arguments and its jobs."""
    return _read_json(folder / "sweep.json", Sweep)["arguments"], [read_run(job) for job in _jobs(folder)]


def read_details(folder: Path) -> Details:
    path = folder / "details.json"
    details: Details = _read_json(path, Details) if path.exists() else {"methods": {}}
    tunings = [tuning for method in details["methods"].values() if (tuning := method.get("tuning"))]
    if any(len(tuning["lr"]) != len(tuning["value"]) for tuning in tunings):
        raise _damaged(path, "rates and their scores differ in number")
    if any(len(x) != len(each["gradient"]) for each in details.get("responses", []) for x in each["updates"].values()):
        raise _damaged(path, "gradients and their updates differ in number")
    surface = details.get("surface")
    if surface and [len(row) for row in surface["loss"]] != [len(surface["x"])] * len(surface["y"]):
        raise _damaged(path, "the surface does not match its grid")
    return details


def read_metrics(folder: Path) -> list[dict[str, Number]]:
    """The logged rows, without a last one that a kill cut short."""
    path = folder / "metrics.jsonl"
    *lines, last = _read(path).split(b"\n") if path.exists() else [b""]
    if last.endswith(b"}"):
        lines.append(last)
    return [_check(path, _parse(path, line), Metrics) for line in lines if line.strip()]


def _jobs(folder: Path) -> list[Path]:
    """Run folders at any depth, in numeric order. Nothing inside a run is a job."""
    children = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")]
    children.sort(key=lambda child: child.name.zfill(12) if child.name.isdigit() else child.name)
    return [job for child in children for job in ([child] if _is_run(child) else _jobs(child))]


def _is_run(folder: Path) -> bool:
    return (folder / "config.yaml").exists() or (folder / "result.json").exists()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name the folder of a metaopt run or sweep.") from error


def _read_json(path: Path, shape: type) -> Any:
    content = _parse(path, _read(path))
    version = content.get("format") if isinstance(content, dict) else None
    refuse_newer(path, version, JSON_FORMAT)
    if version != JSON_FORMAT:
        raise _damaged(path, "it states no known format")
    return _check(path, content, shape)


def _parse(path: Path, text: bytes) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except ValueError as error:
        raise _damaged(path, "it is not whole JSON") from error


_adapter = cache(TypeAdapter)


def _check(path: Path, content: Any, shape: type) -> Any:
    try:
        return _adapter(shape).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc'])) or 'content'}: {first['msg']}") from error


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is cut off or was not written by metaopt ({cause}). Restore it, or repeat the run.")
