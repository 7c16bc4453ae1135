"""`metaopt reproduce`: runs a paper's rows, and writes its tables and figures."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeFloat, model_validator

from metaopt.cli.composing import CommandLine, quoted, unknown
from metaopt.cli.rows import Name, Overrides, Row, folder_of, passed_on, read_plan, reporting, run_rows
from metaopt.cli.run_folder import free_to_change
from metaopt.console import console
from metaopt.errors import UserError
from metaopt.reporting.keys import key_in
from metaopt.reporting.papers import Figure, PaperTable, write_paper

REFERENCE = re.compile(r"(?<=[=\[,: ])@([\w-]+)((?:/[\w.-]+)*)")  # @run or @run/file, as a value.


class PaperRun(BaseModel, extra="forbid"):
    command: Literal["train", "evaluate", "compare", "probe"] = "train"
    overrides: Overrides = []
    budgets: dict[str, Overrides] = {}
    minutes: dict[str, NonNegativeFloat] = {}


class Paper(BaseModel, extra="forbid"):
    title: str
    budgets: dict[Name, Overrides]
    runs: dict[Name, PaperRun]
    tables: list[PaperTable] = []
    figures: list[Figure] = []

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        earlier = set[str]()
        for name, run in self.runs.items():
            if odd := {*run.budgets, *run.minutes} - {*self.budgets}:
                raise ValueError(f"{name} has the budget {min(odd)}, which `budgets` lacks")
            if odd := {need for budget in self.budgets for need in _needs(self.overrides(name, budget))} - earlier:
                raise ValueError(f"{name} needs @{min(odd)}, which is not a run above it")
            earlier.add(name)
        shown = [cell.run for table in self.tables for cell in table.rows.values()] + [x.run for x in self.figures]
        if odd := {*shown} - earlier:
            raise ValueError(f"a table or figure shows {min(odd)}, which is not a run")
        return self

    def minutes(self, budget: str) -> float:
        return sum(run.minutes.get(budget, 0) for run in self.runs.values())

    def overrides(self, name: str, budget: str) -> list[str]:
        run = self.runs[name]
        return [*run.overrides, *self.budgets[budget], *run.budgets.get(budget, [])]


def reproduce(line: CommandLine) -> int:
    name, paper = read_plan(line, "paper", Paper)
    typed = passed_on(line, "paper", "budget")
    budget = str(line.get("budget") or next(iter(paper.budgets), ""))
    if budget not in paper.budgets:
        raise UserError(unknown("budget", budget, list(paper.budgets)))
    folder = folder_of(line, Path("outputs", f"{name}_{budget}"))
    stated = " ".join([budget, *(x for x in typed if not free_to_change(key_in(x)) and key_in(x) != "seed")])

    def row(name: str) -> Row:
        own = paper.overrides(name, budget)
        placed = [REFERENCE.sub(lambda found: quoted(f"{folder.absolute() / found[1]}{found[2]}"), x) for x in own]
        return Row(paper.runs[name].command, [*placed, *typed], _needs(own), stated)

    def announce(names: list[str]) -> None:
        minutes = {name: paper.runs[name].minutes.get(budget) for name in names}
        each = ", ".join(f"{name} ({'unknown' if x is None else _duration(x)})" for name, x in minutes.items())
        console.print(f"Expected time at budget={budget}: {_duration(sum(filter(None, minutes.values())))}.")
        console.print(f"To run: {each}.")
        console.print(f"The whole paper: {', '.join(f'{_duration(paper.minutes(x))} at {x}' for x in paper.budgets)}.")

    status = run_rows(line, {name: row(name) for name in paper.runs}, folder, announce)
    expected = {name: {x: run.minutes.get(x) for x in paper.budgets} for name, run in paper.runs.items()}
    with reporting(folder):
        write_paper(folder, paper.title, expected, paper.tables, paper.figures)
    return status


def _needs(overrides: list[str]) -> list[str]:
    return list(dict.fromkeys(name for override in overrides for name, _ in REFERENCE.findall(override)))


def _duration(minutes: float) -> str:
    return (
        f"{minutes / 60:.1f} h" if minutes >= 100 else f"{minutes:.0f} min" if minutes >= 2 else f"{60 * minutes:.0f} s"
    )
