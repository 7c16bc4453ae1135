"""Optimizers over a suite of problems, each held against a reference."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from metaopt.errors import UserError
from metaopt.reporting.cells import Estimate, Row, Table
from metaopt.reporting.formats import print_tables
from metaopt.reporting.report import write_summary
from metaopt.reporting.runs import Run, read_details, read_runs

WINDOW = 100


@dataclass(frozen=True)
class Entry:
    """One optimizer on one problem."""

    score: dict[str, Any]
    curve: np.ndarray  # The trailing mean of the minibatch loss after each number of steps, from 0.

    @property
    def loss(self) -> float:
        loss = self.score.get("final_loss")
        return math.inf if loss is None else loss

    def steps_to(self, reference: "Entry") -> float:
        """Infinite if it never reaches the reference's last level, or diverges afterwards."""
        below = np.flatnonzero(self.curve <= reference.curve[-1])
        return int(below[0]) if below.size and self.loss < math.inf else math.inf

    def shares(self, reference: "Entry") -> tuple[float, float | None]:
        """Of the reference's steps, and of its time."""
        steps = self.steps_to(reference) / max(1, len(reference.curve) - 1)
        mine, theirs = self.score.get("seconds"), reference.score.get("seconds")
        return steps, steps * mine / theirs if mine and theirs else None


Problems = dict[str, dict[str, Entry]]


def write_suite(folder: Path, title: str, names: list[str], reference: str, beside: list[Path]) -> None:
    """`beside` are folders of earlier comparisons, whose optimizers join the tables."""
    from metaopt.reporting.plots import draw_suite  # matplotlib is slow to import.

    runs = read_runs(folder, names)
    problems = {name: _entries(run) for name, run in runs.items() if run.status == "finished" and run.scores}
    for other in beside:
        for name, run in read_runs(other, list(problems)).items():
            if run.scores and _problem(run) != _problem(runs[name]):
                raise UserError(
                    f"{run.folder} had another task, network, data, seed or number of steps or problems. "
                    "Leave it out of `beside`, or compare again with its settings."
                )
            for label, entry in _entries(run).items():
                problems[name][f"{label} ({other.name})" if label in problems[name] else label] = entry
    outcomes = {name: runs[name].status if name in runs else "not run" for name in names}
    if problems:
        curves = {name: {label: x.curve for label, x in entries.items()} for name, entries in problems.items()}
        draw_suite(folder / "curves.png", curves, reference)
    tables = [_problems_table(outcomes, problems, runs, reference), _totals_table(len(names), problems, reference)]
    print_tables(tables)
    write_summary(
        folder, title, tables, {f"The training loss, as a trailing mean of {WINDOW} steps": "curves.png"}, runs
    )


def trailing_mean(values: list[float | None]) -> np.ndarray:
    """NaN until the window is full, and while it holds a loss that is not finite."""
    window = min(WINDOW, len(values))
    means = np.lib.stride_tricks.sliding_window_view(np.array(values, dtype=float), window).mean(1)
    return np.concatenate([np.full(window - 1, np.nan), means])


def _problem(run: Run) -> list[Any]:
    task, settings = run.config["task"] | {"data_dir": None}, run.config["evaluation"]
    data = run.result.get("provenance", {}).get("data")
    return [
        task,
        run.config["optimizee"],
        run.config["seed"],
        data,
        *(settings[x] for x in ("split", "steps", "tasks")),
    ]


def _entries(run: Run) -> dict[str, Entry]:
    methods, entries = read_details(run.folder)["methods"], {}
    for label, score in run.scores.items():
        curve = (methods.get(label, {}).get("curves") or {}).get("loss")
        entries[label] = Entry(score, trailing_mean((curve and curve["mean"]) or [None]))
    return entries


def _reference(entries: dict[str, Entry], label: str) -> Entry | None:
    return entries[label] if label in entries and np.isfinite(entries[label].curve[-1]) else None


def _problems_table(outcomes: dict[str, str], problems: Problems, runs: dict[str, Run], reference: str) -> Table:
    rows: list[Row] = []
    for name, outcome in outcomes.items():
        if name not in problems:
            rows.append({"problem": name, "optimizer": None, "outcome": outcome})
        for label, entry in problems.get(name, {}).items():
            score, rival = entry.score, _reference(problems[name], reference)
            row: Row = {
                "problem": name,
                "optimizer": label,
                "final loss": Estimate(score.get("final_loss"), score.get("ci95")),
            }
            row |= {key: score.get(key) for key in ("lr", "diverged", "steps", "seconds")}
            if rival:
                steps, time = entry.shares(rival)
                row["steps to reach"] = _finite(entry.steps_to(rival))
                row["seconds to reach"] = _finite(time and time * rival.score["seconds"])
                row |= {"share of steps": _finite(steps), "share of time": _finite(time)}
                row["outcome"] = "reference" if label == reference else _outcome(entry, rival)
            rows.append(row)
    devices = dict.fromkeys(str(runs[name].result.get("provenance", {}).get("device")) for name in problems)
    reach = (
        f"To reach: until the trailing mean of {WINDOW} minibatch losses is at most that of {reference} at its last "
        f"step. Shares are of the whole run of {reference}. A win is a lower final loss."
    )
    return Table(rows, "Each problem", {"device": ", ".join(devices)} if devices else {}, [reach])


def _totals_table(count: int, problems: Problems, reference: str) -> Table:
    pairs: dict[str, list[tuple[Entry, Entry]]] = {}
    for entries in problems.values():
        if rival := _reference(entries, reference):
            for label, entry in entries.items():
                pairs.setdefault(label, []).append((entry, rival))
    rows: list[Row] = []
    for label, contests in pairs.items():
        steps, times = zip(*(entry.shares(rival) for entry, rival in contests), strict=True)
        outcomes = [_outcome(*contest) for contest in contests]
        row: Row = {"optimizer": label, "problems": len(contests), "median share of steps": _finite(median(steps))}
        row["median share of time"] = None if None in times else _finite(median(times))
        row |= {"wins": outcomes.count("win"), "losses": outcomes.count("loss")}
        rows.append(row | {"diverged": sum(entry.loss == math.inf for entry, _ in contests)})
    notes = [f"{len(pairs.get(reference, []))} of the {count} problems have a result of {reference} to hold against."]
    notes += [] if rows or not problems else ["List it in `optimizers`, or name another label: reference=LABEL."]
    return Table(rows, f"Against {reference}", notes=notes)


def _outcome(entry: Entry, reference: Entry) -> str:
    return "win" if entry.loss < reference.loss else "loss" if entry.loss > reference.loss else "tie"


def _finite(value: float | None) -> float | str | None:
    return "never" if value == math.inf else value
