"""Times a sweep against separate commands, and the share of a run that goes to logging and checkpoints.

Arguments of the form key=value go to every run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

SPEED_UP, SHARE = 3, 0.03
SHORT = "trainer.updates=20", "trainer.meta_batch=16", "evaluation.tasks=64", "evaluation.baselines=[]"


def command_seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "metaopt", "train", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def run_seconds(*arguments: str) -> tuple[float, dict[str, float]]:
    """The seconds of one run in this process, from its first import, and of its parts."""
    began, spent = time.perf_counter(), Counter[str]()
    from metaopt.cli import job, main
    from metaopt.training import checkpoints, trainer

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            value = function(*args, **kwargs)
            spent.update({part: time.perf_counter() - start})
            return value

        return call

    parts = [("W&B, offline", job.WandbLogger, name) for name in ("__init__", "log", "close")]
    parts += [("metrics.jsonl", trainer, "append"), ("checkpoints", checkpoints, "save")]
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        for part, owner, name in parts:
            stack.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        if status := main.main(["train", *arguments]):
            sys.exit(status)
    return time.perf_counter() - began, dict(spent)


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=32)
    parser.add_argument("--commands", type=int, default=32, help="how many separate commands to time; scaled to --jobs")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    os.environ["WANDB_MODE"] = "offline"
    short, jobs = (*SHORT, *options.overrides), options.jobs
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        command_seconds(*short, f"run_dir={out / 'warm'}")  # Compiles the kernels.
        whole, parts = run_seconds(*options.overrides, f"run_dir={out / 'default'}")
        seeds = range(options.commands)
        each = [command_seconds(*short, f"seed={seed}", f"run_dir={out / str(seed)}") for seed in seeds]
        apart = jobs * sum(each) / len(each)
        swept = command_seconds("-m", *short, f"seed=range({jobs})", f"run_dir={out / 'sweep'}")
    spent = sum(parts.values())
    print(f"A short job is: metaopt train {' '.join(short)}\n")
    print("| What | Seconds | Ratio | Target |\n| --- | ---: | ---: | --- |")
    print(f"| {jobs} short jobs as separate commands | {apart:.1f} | | |")
    ratio = apart / swept
    print(f"| The same as one sweep | {swept:.1f} | {ratio:.1f}x faster | {SPEED_UP}x: {verdict(ratio >= SPEED_UP)} |")
    print(f"| `{' '.join(['metaopt train', *options.overrides])}` | {whole:.1f} | | |")
    share = spent / whole
    print(f"| Its logging and checkpoints | {spent:.2f} | {share:.1%} | under {SHARE:.0%}: {verdict(share < SHARE)} |")
    for part, seconds in parts.items():
        print(f"| Of those, {part} | {seconds:.2f} | {seconds / whole:.1%} | |")


if __name__ == "__main__":
    main()
