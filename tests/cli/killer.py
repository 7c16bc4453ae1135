"""Forks runs from one warm process, kills each at a random function call, and resumes it. See test_resume.py."""

import itertools
import json
import os
import random
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from metaopt.cli import job, run_folder
from metaopt.cli.main import main

KILLS = 20
claimed, run_job = run_folder.claimed, job.run_job


def train(line, config, folder, killed_at=None):
    """Returns how many calls and returns the run made while it held its folder."""
    events, config.run_dir = itertools.count(), str(folder)

    def count(*_):
        if next(events) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def watched(*arguments):
        with claimed(*arguments) as record:
            sys.setprofile(count)
            yield record
            sys.setprofile(None)

    with patch.object(run_folder, "claimed", watched):
        assert run_job(line, config)["status"] == "finished"
    return next(events)


def is_killed(*arguments):
    if not (child := os.fork()):
        status = 1
        try:
            train(*arguments)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def kill_often(line, config):
    """Stands in for a job, so that the config is composed once. A run that gets to its end is followed by another."""
    root = Path(config.run_dir)
    config.run_dir = str(root / "unbroken")
    result = run_job(line, config)
    length, rows_at_kills, runs = train(line, config, root / "measured"), [], 0
    while len(rows_at_kills) < KILLS:
        if is_killed(line, config, folder := root / f"killed{runs}", random.randrange(length)):
            rows_at_kills.append(sum(len(path.read_bytes().splitlines()) for path in folder.glob("metrics.jsonl")))
        else:
            runs += 1
    train(line, config, root / f"killed{runs}")
    (root / "rows_at_kills.json").write_text(json.dumps(rows_at_kills))
    return result


if __name__ == "__main__":
    random.seed(0)
    job.run_job, job.draw = kill_often, lambda folder: []
    for name, line in json.loads(sys.argv[1]).items():
        assert main(["train", *line.split(), "trainer.save_seconds=0", "resume=true", f"run_dir={name}"]) == 0
