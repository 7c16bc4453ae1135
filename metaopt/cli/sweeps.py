"""What surrounds Hydra's multirun: one folder, resuming, and the closing table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from metaopt.cli.composing import CommandLine, quoted
from metaopt.cli.run_folder import check_unused, fresh_name, read_json, write_json
from metaopt.errors import UserError
from metaopt.files import writing

_MAY_IMPORT = re.compile(r"_target_|\$|\\|^[+~]*hydra(?!/\w+=[\w-]+$)|^-(?!m$|-multirun$)|(optimizers|baselines)\b.*\.")


@contextmanager
def sweeping(line: CommandLine, statuses: list[str]) -> Iterator[CommandLine | None]:
    """Yields the sweep's command line, or None for a single job. Afterwards `statuses` has every job's outcome."""
    resume = line.get("resume")
    folder = Path(resume if isinstance(resume, str) else line.get("run_dir") or fresh_name()).expanduser()
    record = folder / "sweep.json"
    if not line.multirun and not (resume and record.exists()):
        yield None
        return
    if isinstance(resume, str) and not record.exists():
        raise UserError(f"There is no sweep in {folder}. Name a folder that holds sweep.json.")
    if not line.multirun:
        line = _repeated(line, record)
    elif not (resume and record.exists()):
        check_unused(folder)
    line = replace(line, overrides=[x for x in line.overrides if x.partition("=")[0] not in ("resume", "run_dir")])
    if not record.exists():
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_json(record, {"command": line.command, "arguments": line.arguments})
    try:
        yield line.plus([], [f"hydra.sweep.dir={quoted(folder)}"])
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Go on with: metaopt {line.command} resume={folder}") from None
    except UserError:
        if not any(folder.rglob("run.json")):  # Nothing has run, so the corrected command may use the folder.
            for name in "sweep.json", "multirun.yaml":
                (folder / name).unlink(missing_ok=True)
        raise
    from metaopt.reporting.sweeps import print_sweep

    statuses[:] = [read_json(path, "status")["status"] for path in folder.rglob("result.json")]
    print_sweep(folder)
    print(f"Sweep: {folder}")


def _repeated(line: CommandLine, record: Path) -> CommandLine:
    stored = read_json(record, "command", "arguments")
    if stored["command"] != line.command or any(_MAY_IMPORT.search(str(x)) for x in stored["arguments"]):
        raise UserError(f"Repeat the command that began this sweep, with resume={record.parent} added.")
    return CommandLine.parse(line.command, [*stored["arguments"], *line.typed])
