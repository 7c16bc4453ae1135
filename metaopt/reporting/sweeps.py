"""One table over the jobs of a sweep."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from metaopt.reporting.cells import Cell, Estimate, Row, Table
from metaopt.reporting.formats import print_table
from metaopt.reporting.keys import flattened, key_in
from metaopt.reporting.runs import Run, read_sweep
from metaopt.reporting.tables import main_figure

IGNORED = ("seed", "run_dir", "resume", "logger")
Settings = dict[str, Any]


def print_sweep(folder: Path) -> None:
    print_table(sweep_table(*read_sweep(folder), title=str(folder)))


def sweep_table(arguments: list[str], runs: list[Run], title: str = "") -> Table:
    """A row for each config, over its seeds."""
    if not runs:
        return Table([], title, notes=["No job of this sweep has started."])
    jobs: dict[str, list[Run]] = {}
    for run in runs:
        jobs.setdefault(_written(_settings(run)), []).append(run)
    groups = list(jobs.values())
    configs = [_settings(seeds[0]) for seeds in groups]
    swept = _swept(configs, arguments)
    values = [{name: config.get(key, "") for name, key in swept.items()} for config in configs]
    validations = [_validation(seeds) for seeds in groups]
    rows: list[Row] = [
        {"config": index + 1}
        | {key: _shown(value) for key, value in values[index].items()}
        | {"validation": validations[index]}
        | _figures(seeds)
        | {"runs": ", ".join(f"{n} {status}" for status, n in Counter(run.status for run in seeds).items())}
        for index, seeds in enumerate(groups)
    ]
    eligible = {
        index: validation.value
        for index, validation in enumerate(validations)
        if validation and validation.value is not None and all(run.status == "finished" for run in groups[index])
    }
    verdict = "No config is named best: none has a validation from runs that all finished."
    if eligible:
        best = min(eligible, key=eligible.__getitem__)
        named = " ".join(f"{key}={_written(value)}" for key, value in values[best].items() if value != "")
        verdict = f"Best by validation: config {best + 1}" + (f", {named}" if named else "")
    method = "Means over finished seeds ± 95% t-interval. To be best, all of a config's runs must finish."
    return Table(rows, title, notes=[method, verdict])


def over_seeds(values: list[float | None]) -> Estimate:
    """The mean with its t-interval. One diverged value makes the mean diverged."""
    finite = [value for value in values if value is not None]
    if len(finite) < len(values):
        return Estimate(None)
    count = len(finite)
    return Estimate(fmean(finite), _t_quantile(count - 1) * stdev(finite) / count**0.5 if count > 1 else None)


def _t_quantile(freedom: int) -> float:
    """Student's 97.5% point. With t = √freedom · tan θ, the density is proportional to cos(θ)^(freedom − 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _validation(seeds: list[Run]) -> Estimate | None:
    if any(run.status == "diverged" for run in seeds):
        return Estimate(None)
    values = [run.result.get("validation") for run in seeds if run.status == "finished"]
    return over_seeds(values) if any(value is not None for value in values) else None


def _figures(seeds: list[Run]) -> Row:
    """The main figure of what was trained or evaluated, or of each method that was compared."""
    scores = [run.scores for run in seeds if run.status == "finished" and run.scores]
    if not scores:
        return {}
    compared = seeds[0].result.get("command") in ("compare", "probe")
    row: Row = {}
    for index, label in enumerate(list(scores[0])[: None if compared else 1]):
        figures = [main_figure(list(score.values())[index]) for score in scores]
        name, first = figures[0]
        values = [figure.value for _, figure in figures] + [None for run in seeds if run.status == "diverged"]
        row[f"{label}: {name}" if compared else name] = replace(over_seeds(values), share=first.share)
    return row


def _settings(run: Run) -> Settings:
    return flattened({key: value for key, value in run.config.items() if key not in IGNORED})


def _swept(configs: list[Settings], arguments: list[str]) -> dict[str, str]:
    """The keys that differ, under the names that users type.

    Left out are those that only follow from another, as Adam's betas do from its name.
    """

    def column(key: str) -> list[str]:
        return [_written(config.get(key)) for config in configs]

    def variants(*keys: str) -> int:
        return len(set(zip(*map(column, keys), strict=True)) or {()})

    keys = [key for key in dict.fromkeys(key for config in configs for key in config) if variants(key) > 1]
    asked = {*map(key_in, arguments)}
    names = [key for key in keys if key.endswith(".name") and key.removesuffix(".name") in asked]
    copies = {key for key in keys if any(column(key) == column(other) for other in asked)}  # Interpolations.
    free = {key for key in keys if variants(*names, key) > variants(*names)} - copies
    return {key.removesuffix(".name") if key in names else key: key for key in keys if key in {*names, *asked, *free}}


def _shown(value: Any) -> Cell:
    return value if isinstance(value, int | float) else _written(value)


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True, default=str)
