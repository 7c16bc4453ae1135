"""A paper's tables: each cell of ours beside the published one, with what made it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat

from metaopt.reporting.cells import Estimate, Row, Table, text
from metaopt.reporting.formats import print_tables
from metaopt.reporting.report import write_summary
from metaopt.reporting.runs import Run, read_id, read_runs
from metaopt.reporting.tables import main_figure

Score = Mapping[str, Any]
Runs = Mapping[str, Run]
Minutes = Mapping[str, Mapping[str, float | None]]  # Expected, by run and budget.
MEASURED = "outcome", "final loss", "best baseline", "its loss", "transductive"
MADE = "budget", "seed", "data", "scored on", "device"
NOTES = {
    "accuracy": "A cell is short if it lies below the published 95% interval.",
    "loss": "A cell is short if it lies above the published value.",
    "ratio": "A ratio is the final loss over that of the best tuned baseline. "
    "It is short if it lies above the published one, or above 1 where none is published.",
}


class PaperCell(BaseModel, extra="forbid"):
    run: str
    method: str | None = None  # A label among the run's scores; by default its first.
    published: FiniteFloat | None = None
    ci95: Annotated[FiniteFloat, Field(ge=0)] | None = None


class PaperTable(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    title: str
    figure: Literal["accuracy", "loss", "ratio"]
    rows: dict[str, PaperCell]
    notes: list[str] = []


class Figure(BaseModel, extra="forbid"):
    title: str
    run: str
    picture: Annotated[str, Field(pattern=r"^[\w-]+\.png$")]


def write_paper(folder: Path, title: str, minutes: Minutes, tables: list[PaperTable], figures: list[Figure]) -> None:
    runs = read_runs(folder, list(minutes))
    pictures = {figure.title: f"{figure.run}/{figure.picture}" for figure in figures}
    filled = [paper_table(table, runs) for table in tables]
    print_tables(map(_narrowed, filled))
    write_summary(folder, title, [*filled, _minutes_table(minutes, runs)], pictures, runs)


def paper_table(table: PaperTable, runs: Runs) -> Table:
    rows = []
    for label, cell in table.rows.items():
        published = None if cell.published is None else Estimate(cell.published, cell.ci95, table.figure == "accuracy")
        shown = cell.published if table.figure == "ratio" else published  # Ratios are read off figures, to two digits.
        blank: Row = {"row": label, table.figure: None, "published": shown} | dict.fromkeys(MEASURED)
        rows.append(blank | _measured(table.figure, cell, runs))
    return Table(rows, table.title, notes=[NOTES[table.figure], *table.notes])


def _narrowed(table: Table) -> Table:
    """For a terminal: what all its runs share is stated once, and the account of their training is left out."""
    values = {name: {row[name] for row in table.rows if row.get(name) is not None} for name in MADE}
    facts = {name: found.pop() for name, found in values.items() if len(found) == 1}
    hidden = {*facts, "updates", "seconds", "from"}
    return replace(table, rows=[{k: x for k, x in row.items() if k not in hidden} for row in table.rows], facts=facts)


def _minutes_table(minutes: Minutes, runs: Runs) -> Table:
    rows: list[Row] = []
    for name, expected in minutes.items():
        rows.append({"run": name, "outcome": runs[name].status if name in runs else "not run"})
        rows[-1] |= {f"minutes at {budget}": x for budget, x in expected.items()}
    return Table(rows, "Runs, and their expected time")


def _measured(kind: str, cell: PaperCell, runs: Runs) -> Row:
    run = runs.get(cell.run)
    if run is None or run.status != "finished":
        return {"outcome": run.status if run else "not run"} | (_made(run, {}, runs) if run else {})
    label = cell.method or next(iter(run.scores), "")
    score = run.scores.get(label, {})
    tuned = {name: x for name, x in run.scores.items() if "lr" in x and not x.get("fixed_lr")}
    rivals = {name: x["final_loss"] for name, x in tuned.items() if x.get("final_loss")}
    rivals.pop(label, None)
    if ("accuracy" if kind == "accuracy" else "final_loss") not in score or (kind == "ratio" and not rivals):
        return {"outcome": "not scored"} | _made(run, score, runs)
    ours, bar, beside = main_figure(score)[1], cell.published, Row()
    if kind == "ratio":
        best = min(rivals, key=rivals.__getitem__)
        beside = {"final loss": ours, "best baseline": best, "its loss": main_figure(run.scores[best])[1]}
        ours, bar = Estimate(ours.value and ours.value / rivals[best]), 1.0 if bar is None else bar
    outcome = "diverged" if ours.value is None else None
    if ours.value is not None and bar is not None:
        shortfall = bar - ours.value if kind == "accuracy" else ours.value - bar
        outcome = "short" if shortfall > (cell.ci95 or 0) + 1e-12 else "met"
    beside["transductive"] = score.get("transductive")
    return {kind: ours, "outcome": outcome} | beside | _made(run, score, runs)


def _made(run: Run, score: Score, runs: Runs) -> Row:
    provenance, unit = run.result.get("provenance", {}), "episodes" if "episodes" in score else "problems"
    data = [run.config["task"].get("name"), str(provenance.get("data") or "")[:8]]
    return {
        "budget": run.config.get("row", {}).get("budget", "unknown"),
        "seed": run.config.get("seed"),
        "data": " ".join(filter(None, data)),
        "scored on": f"{score[unit]} {score.get('split')} {unit}" if unit in score else None,
        "device": provenance.get("device"),
        "updates": run.result.get("updates") or None,
        "seconds": run.result.get("train_seconds") if run.result.get("updates") else None,
        "from": "; ".join(_sources(run, runs)) or None,
    }


def _sources(run: Run, runs: Runs) -> list[str]:
    """What made the runs whose checkpoints this one took."""
    lines = []
    for name, identity in run.config.get("row", {}).get("sources", {}).items():
        if name not in runs or read_id(runs[name].folder) != identity:
            lines.append(f"a {name} that is no longer here")
            continue
        made = {key: text(x) for key, x in _made(runs[name], {}, {}).items()}
        facts = "{budget}, seed {seed}, {updates} updates, {seconds} s, {device}".format_map(made)
        lines += [f"{name}: {facts}", *_sources(runs[name], runs)]
    return lines
