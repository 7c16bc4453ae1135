"""Named runs in one folder, as papers and suites have them: each is run once, after those that it needs."""

import gc
import shlex
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import pydantic
import yaml
from filelock import FileLock, Timeout

from metaopt.cli.composing import CommandLine, explained, quoted, unknown
from metaopt.cli.launch import launch, spread
from metaopt.cli.run_folder import ENDED, Clash, free_to_change, read_record, status_of
from metaopt.console import console
from metaopt.errors import UserError
from metaopt.files import writing
from metaopt.reporting.keys import key_in

Name = Annotated[str, pydantic.Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]  # Also that of a folder.
Overrides = list[Annotated[str, pydantic.Field(pattern=r"^[+~]*[\w/]")]]
OWN_KEYS = "rows", "run_dir", "resume"
LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Row:
    command: str
    overrides: list[str]
    needs: list[str] = field(default_factory=list)
    budget: str | None = None  # Stored with the run, for its cells to state.


def read_plan[M: pydantic.BaseModel](line: CommandLine, group: str, shape: type[M]) -> tuple[str, M]:
    """The file that `group=` names: by its path, in --config-dir, or among the shipped ones. It is plain YAML."""
    folders = [Path(str(files("metaopt_configs"))), *([Path(line.config_dir)] if line.config_dir else [])]
    known = {path.stem: path for folder in folders for path in sorted(folder.glob(f"{group}/*.yaml"))}
    name = str(line.get(group) or "")
    path = known.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{unknown(group, name, list(known))} Or give the path of your own: {group}=FILE.yaml.")
    if path.stat().st_size > LARGEST_FILE:
        raise UserError(f"{path} is over 1 MB, which is too large for a {group}. Name its YAML file.")
    try:
        return path.stem, shape.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg'].removeprefix('Value error, ')}"
    raise UserError(f"Cannot read the {group} {path} ({cause}). docs/reproducing.md gives the format.")


def folder_of(line: CommandLine, default: Path) -> Path:
    resume, folder = line.get("resume"), line.folder(default)
    if (isinstance(resume, str) or line.get("rows") == []) and not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Name the one that holds the rows: run_dir=FOLDER.")
    if any((folder / name).exists() for name in ("run.json", "sweep.json")):
        raise UserError(f"{folder} is a single run or a sweep. Choose another run_dir.")
    return folder


def passed_on(line: CommandLine, *own: str) -> list[str]:
    """The typed overrides that every row gets."""
    if swept := [x.key_or_group for x in line.parsed() if x.is_sweep_override()]:
        raise UserError(f"{swept[0]} cannot be swept here. Give one value, or write a list: [a,b].")
    return [x for x in line.without(*OWN_KEYS, *own).overrides if not _for_hydra(x)]


def run_rows(line: CommandLine, rows: dict[str, Row], folder: Path, announce: Callable[[list[str]], None]) -> int:
    """Runs those that `rows=` asks for and that have not ended. Returns the exit status."""
    if flags := [x for x in line.other_flags if x.startswith("-") and key_in(x) not in ("--config-dir", "-cd")]:
        raise UserError(f"{flags[0]} applies to a single run. Leave it out.")
    asked = _asked(line, list(rows))
    waiting = _pending(rows, asked, folder)
    for name in waiting:
        _check(line, name, rows[name])
    if ended := [name for name in asked if name not in waiting]:
        for name in ended:
            _check_unchanged(rows[name], folder / name, pooled=bool(waiting))
        console.print(f"Already ended in {folder}: {', '.join(ended)}. To run a row anew, delete its folder.")
    if waiting:
        announce(waiting)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    engine = replace(line, overrides=[x for x in line.overrides if _for_hydra(x)])

    def run(name: str) -> None:
        _run_row(name, rows[name], folder, line.other_flags)

    try:
        while engine.overrides and waiting:
            ready = [name for name in waiting if not {*rows[name].needs} & {*waiting}]
            waiting = [name for name in waiting if name not in ready]
            spread(engine, ready, run, folder / ".launcher")
        for name in waiting:
            run(name)
    except KeyboardInterrupt:
        typed = [x for x in line.typed if key_in(x) not in ("run_dir", "resume")]
        again = shlex.join(["metaopt", line.command, *typed, f"run_dir={folder}"])
        raise KeyboardInterrupt(f"Go on with: {again}") from None
    if failed := [name for name in asked if status_of(folder / name) not in ENDED]:
        console.print(f"Did not finish: {', '.join(failed)}.")
    return int(bool(failed))


def reporting(folder: Path) -> AbstractContextManager[object]:
    """Processes that share the folder read and write in turn, so the last report has all their rows."""
    with writing(folder):
        return _held(folder / ".lock", "Waiting for another process, which is writing the report.")


def _for_hydra(override: str) -> bool:
    return key_in(override).startswith(("hydra/", "hydra."))


def _asked(line: CommandLine, names: list[str]) -> list[str]:
    given = line.get_list("rows")
    asked = names if given is None else given
    for name in asked:
        if name not in names:
            raise UserError(unknown("row", name, names))
    return asked


def _pending(rows: dict[str, Row], asked: list[str], folder: Path) -> list[str]:
    """A row needs only rows before it, so one pass backwards finds all."""
    wanted, pending = {*asked}, list[str]()
    for name in reversed(rows):
        if name in wanted and status_of(folder / name) not in ENDED:
            wanted |= {*rows[name].needs}
            pending.insert(0, name)
    return pending


def _check(whole: CommandLine, name: str, row: Row) -> None:
    """Finds a mistyped key before any row runs. A row that takes its task from a checkpoint has to wait."""
    try:
        line = CommandLine.parse(row.command, [*row.overrides, *whole.other_flags])
        if "task" in line.given or "checkpoint" not in line.given:
            with explained(line):
                line.composed(line.overrides)
    except UserError as error:
        raise UserError(f"In the row {name}: {error}") from error


def _check_unchanged(row: Row, folder: Path, pooled: bool) -> None:
    """A paper's cells state what their rows ran with, but a suite's report would pass for the new command's."""
    if not row.budget and (was := shlex.split(read_record(folder).get("typed", ""))):
        old, new = ({key_in(x): x for x in line if "=" in x and x[0] != "-"} for line in (was, row.overrides))
        for key in old | new if pooled else new:
            if old.get(key) != new.get(key) and not free_to_change(key):
                setting = f"without {new[key]}" if key in new else f"with {old[key]}"
                raise UserError(f"{folder} ran {setting}. Choose another run_dir, or other rows=[...].")


def _run_row(name: str, row: Row, folder: Path, flags: list[str]) -> None:
    """Waits for another process that is running the same row, since both may need it."""
    try:
        with _held(folder / f".{name}.lock", f"Waiting for another process, which is running the row {name}."):
            if status_of(folder / name) in ENDED:
                return
            if missing := [need for need in row.needs if status_of(folder / need) != "finished"]:
                raise UserError(f"It needs {missing[0]}, which has not finished.")
            arguments = [
                *row.overrides,
                *_record(row, folder),
                f"run_dir={quoted(folder / name)}",
                "resume=true",
                *flags,
            ]
            launch(row.command, arguments)
    except Clash as error:
        console.print(f"The row {name} cannot go on: {error} To run it anew, delete its folder.")
    except Exception as error:
        console.print(f"The row {name} failed: {error if isinstance(error, UserError) else traceback.format_exc()}")
    gc.collect()  # The next row needs the device's memory.


def _held(path: Path, waiting: str) -> AbstractContextManager[object]:
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        console.print(waiting)
        return FileLock(path)


def _record(row: Row, folder: Path) -> list[str]:
    """The ids tell when a run that this one needed has since been replaced."""
    sources = [f"+row.sources.{need}={quoted(read_record(folder / need)['id'])}" for need in row.needs]
    stated = [f"+row.budget={quoted(row.budget)}", f"+row.folder={quoted(folder.absolute())}"]
    return [*stated, *sources] if row.budget else []
