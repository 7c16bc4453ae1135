"""Hands a command line to Hydra, as one job or as a sweep."""

import os
import sys
from functools import partial
from typing import Any
from unittest.mock import patch

import hydra
from omegaconf import DictConfig

from metaopt.cli.composing import CommandLine, explained, prepare
from metaopt.cli.stored import with_stored
from metaopt.cli.sweeps import sweeping


def launch(command: str, arguments: list[str]) -> int:
    """Returns the exit status."""
    prepare()
    line, statuses = CommandLine.parse(command, arguments), list[str]()
    with sweeping(line, statuses) as sweep:
        line = sweep or line
        with explained(line):
            line = with_stored(line)
            job = partial(_job, line, statuses)

            @hydra.main("pkg://metaopt_configs", "config", version_base="1.3")
            def run(config: DictConfig) -> Any:
                return job(config)

            # Hydra reads its arguments from sys.argv, and lets errors through only under this variable.
            with patch.object(sys, "argv", ["metaopt", *line.arguments]), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
                run()
    return int("failed" in statuses or (statuses == ["diverged"] and not sweep))


def _job(line: CommandLine, statuses: list[str], config: DictConfig) -> float:
    """Returns the validation score, which sweepers minimise."""
    from metaopt.cli.job import run_job

    result = run_job(line, config)
    statuses.append(result["status"])
    finished = result["status"] == "finished" and result["validation"] is not None
    return result["validation"] if finished else float("inf")
