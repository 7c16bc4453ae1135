"""Hands a command line to Hydra, as one job or as a sweep."""

import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from metaopt.cli.composing import CommandLine, explained, prepare, quoted
from metaopt.cli.stored import with_stored
from metaopt.cli.sweeps import batches, conclude, sweep_folder, sweeping
from metaopt.interrupts import terminating_gently


def launch(command: str, arguments: list[str]) -> int:
    """Returns the exit status."""
    prepare()
    line = CommandLine.parse(command, arguments)
    with terminating_gently():
        if (folder := sweep_folder(line)) is None:
            return int(any(status != "finished" for status in _run(line)))
        with sweeping(line, folder) as whole:
            _run(whole)
    return conclude(folder)


def spread(engine: CommandLine, names: list[str], work: Callable[[str], None], scratch: Path) -> None:
    """Calls `work` with each name, wherever the launcher that `engine` chooses puts it."""
    here = Path.cwd()

    def job(config: DictConfig) -> None:
        os.chdir(here)  # A worker may start elsewhere, and paths are as typed.
        GlobalHydra.instance().clear()  # The work composes configs of its own.
        work(config.job)

    jobs = ["+job=" + ",".join(map(quoted, names)), f"hydra.sweep.dir={quoted(scratch.absolute())}"]
    with explained(engine):
        _under_hydra(replace(engine, flags=["-m", *engine.other_flags]).plus(batches(engine), jobs), job)


def _run(line: CommandLine) -> list[str]:
    """Returns the outcomes of the jobs that ran in this process."""
    statuses, errors = list[str](), list[Exception]()
    with explained(line):
        line = with_stored(line)

        def job(config: DictConfig) -> float:
            """Returns the validation score, which sweepers minimise."""
            from metaopt.cli.job import run_job

            try:
                result = run_job(line, config)
            except Exception as error:
                if line.multirun:
                    raise
                errors.append(error)  # Hydra would print a line of its own before it.
                return math.inf
            statuses.append(result["status"])
            finished = result["status"] == "finished" and result["validation"] is not None
            return result["validation"] if finished else math.inf

        _under_hydra(line, job)
        if errors:
            raise errors[0]
    return statuses


def _under_hydra(line: CommandLine, job: Callable[[DictConfig], Any]) -> None:
    # Hydra reads its arguments from sys.argv, and lets errors through only under this variable.
    with patch.object(sys, "argv", ["metaopt", *line.arguments]), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        hydra.main("pkg://metaopt_configs", "config", version_base="1.3")(job)()
