"""What surrounds Hydra's multirun: one folder, resuming, and the closing table."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from metaopt.cli.composing import CommandLine, quoted
from metaopt.cli.run_folder import ENDED, check_command, check_unused, free_to_change, fresh_name, read_json, write_json
from metaopt.errors import UserError
from metaopt.files import writing
from metaopt.reporting.keys import key_in


def sweep_folder(line: CommandLine) -> Path | None:
    """None, unless the command line runs a sweep."""
    if misplaced := line.given & {"hydra.run.dir", "hydra.sweep.dir"}:
        raise UserError(f"metaopt sets {min(misplaced)} itself. Choose the folder with run_dir=FOLDER.")
    resume, folder = line.get("resume"), line.folder(fresh_name())
    if {"--cfg", "-c", "--info", "-i"} & {key_in(flag) for flag in line.flags}:
        return None
    if resume and (folder / "sweep.json").exists():
        return folder
    if not line.multirun:
        return None
    if line.sweeps("resume") or line.sweeps("run_dir"):
        raise UserError("A sweep has one folder, so resume and run_dir cannot be swept. Give one value.")
    if isinstance(resume, str):
        raise UserError(f"There is no sweep in {folder}. Name a folder that holds sweep.json, or leave out -m.")
    check_unused(folder)
    return folder


@contextmanager
def sweeping(line: CommandLine, folder: Path) -> Iterator[CommandLine]:
    """Yields the command line that runs the sweep in `folder`."""
    line, record = line.without("resume", "run_dir"), folder / "sweep.json"
    with writing(folder):  # Hydra and its launchers write there too.
        if fresh := not record.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_json(record, {"command": line.command, "arguments": line.arguments})
        else:
            line = _continued(line, folder)
        try:
            yield line.plus(batches(line), [f"hydra.sweep.dir={quoted(folder.absolute())}"])
        except KeyboardInterrupt:
            raise KeyboardInterrupt(line.to_resume(folder)) from None
        except Exception:
            if fresh and not any(folder.rglob("run.json")):  # Nothing ran, so the corrected command may use the folder.
                for path in record, folder / "multirun.yaml", *folder.glob("[0-9]*"):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            raise


def conclude(folder: Path) -> int:
    """Prints the table, and returns the exit status."""
    from metaopt.reporting.runs import read_sweep  # These imports would delay every config error.
    from metaopt.reporting.sweeps import print_sweep

    print_sweep(folder)
    print(f"Sweep: {folder}")
    return int(any(job.status not in ENDED for job in read_sweep(folder)[1]))


def batches(line: CommandLine) -> list[str]:
    """Submitit's local executor starts at once all the jobs that it is given, so it gets one for each core."""
    if line.get("hydra/launcher") != "local_submitit" or "hydra/sweeper" in line.given:
        return []
    import numba

    return [f"hydra.sweeper.max_batch_size={numba.config.NUMBA_DEFAULT_NUM_THREADS}"]


def _continued(line: CommandLine, folder: Path) -> CommandLine:
    """The sweep's first arguments, with those that are typed now."""
    stored = read_json(folder / "sweep.json", command=str, arguments=list)
    check_command(folder, stored["command"], line.command)
    first = CommandLine.parse(line.command, [str(x) for x in stored["arguments"]])
    added = [x for x in line.overrides if x not in first.overrides]
    if clashing := [x for x in added if not (free_to_change(key_in(x)) or key_in(x).startswith("hydra"))]:
        raise UserError(f"{folder} ran without {clashing[0]}. Leave it out, or start a new sweep.")
    first = first.without(*map(key_in, added))
    if any(x not in line.arguments for x in first.never_stored):
        raise UserError(
            f"{folder} began with arguments that could import code, which are never taken from a file. "
            f"Check them, and add them to the command: {shlex.join(first.never_stored)}"
        )
    return replace(line, flags=["-m", *line.other_flags], overrides=[*first.overrides, *added])
