"""`metaopt compare suite=NAME`: one comparison for each of a suite's problems, and their summary."""

from pathlib import Path

from pydantic import BaseModel, PositiveInt

from metaopt.cli.composing import CommandLine, explained
from metaopt.cli.rows import Name, Overrides, Row, folder_of, passed_on, read_plan, reporting, run_rows
from metaopt.cli.run_folder import fresh_name
from metaopt.cli.stored import NOTHING_STORED
from metaopt.console import console
from metaopt.errors import UserError
from metaopt.reporting.suites import write_suite


class Suite(BaseModel, extra="forbid"):
    steps: PositiveInt
    overrides: Overrides = []
    problems: dict[Name, Overrides]


def compare_on_suite(line: CommandLine) -> int:
    """A checkpoint brings only its method here, so that a problem is the same for all who are compared on it."""
    title, suite = read_plan(line, "suite", Suite)
    typed, folder = passed_on(line, "suite", "reference", "beside"), folder_of(line, fresh_name())
    beside = [Path(x).expanduser() for x in line.get_list("beside") or []]
    for other in beside:
        if not any((other / name).is_dir() for name in suite.problems):
            raise UserError(
                f"{other} holds no problem of this suite. Give beside= the run_dir of an earlier comparison."
            )
    shared = [NOTHING_STORED, f"evaluation.steps={suite.steps}", *suite.overrides]
    rows = {name: Row("compare", [*shared, *own, *typed]) for name, own in suite.problems.items()}
    for name, row in rows.items():
        with explained(own := CommandLine.parse("compare", [*row.overrides, *line.other_flags])):
            if "ways" in own.skeleton()["task"]:
                raise UserError(
                    f"A suite compares losses, and {name} has episodes. Compare on it alone, or in a sweep."
                )
    status = run_rows(line, rows, folder, lambda names: console.print(f"To run: {', '.join(names)}."))
    with reporting(folder):
        write_suite(folder, title, list(rows), str(line.get("reference") or "adam"), beside)
    return status
