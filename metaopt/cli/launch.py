"""Hands a command line to Hydra, as one job or as a sweep."""

import gc
import math
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig

from metaopt.cli import painter
from metaopt.cli.composing import CommandLine, explained, prepare, quoted
from metaopt.cli.stored import with_stored
from metaopt.cli.sweeps import batches, conclude, sweep_folder, sweeping
from metaopt.cli.unread import check_all_read
from metaopt.interrupts import terminating_gently

_JOB = "metaopt.cli.job"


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
        check_all_read(line)
        line = with_stored(line)

        def job(config: DictConfig) -> float:
            """Returns the validation score, which sweepers minimise."""
            try:
                with nullcontext() if _JOB in sys.modules or line.multirun else painter.helper():
                    result = _job_module().run_job(line, config)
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


def _job_module() -> ModuleType:
    """Imports torch and the library. Garbage collection would only walk their objects, again and again."""
    if _JOB not in sys.modules:
        gc.disable()
        try:
            import_module(_JOB)
        finally:
            gc.freeze()
            gc.enable()
    return import_module(_JOB)


def _under_hydra(line: CommandLine, job: Callable[[DictConfig], Any]) -> None:
    mode = RunMode.MULTIRUN if line.get("hydra.mode") == "MULTIRUN" else None
    with (
        patch.object(sys, "argv", ["metaopt", *line.arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # Otherwise Hydra lets no error through.
        patch.object(Hydra, "get_mode", return_value=mode),  # It would compose the config once more to find this.
        patch.object(ArgumentParser, "_check_help", create=True),  # Python 3.14 rejects a help text of Hydra 1.3's.
    ):
        hydra.main("pkg://metaopt_configs", "config", version_base="1.3")(job)()
