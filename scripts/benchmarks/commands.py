"""Whole commands, from the start of the process to its end, with their kernels already compiled.

A peer is a script that imports torch and then does the same work. It is given its data, and any compiling, for free.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import few_shot
import hand_designed
import torch
from learned import MetaUpdate
from racing import Contestant, Measured, Race, Target, Work, measure, speed_up, within

from metaopt.optimizers import CoordinatewiseLSTM
from metaopt.tasks import MNIST, Omniglot
from metaopt.training import Exam, Method

SCRATCH = tempfile.TemporaryDirectory(prefix="metaopt-benchmarks-")
BARE = "logger=none evaluation.tasks=0 trainer.validation_tasks=1 trainer.validation_steps=1"
EXACT = f"train task=mnist trainer.unroll=20 optimizer.replay_share=1 {BARE}"
SHORT = "train trainer.updates=20 trainer.meta_batch=16 evaluation.tasks=64 evaluation.baselines=[]"
PORT_MINUTES = 15
_UNDER_2_GB = Target("2 GB", lambda ours, _: ours.gigabytes < 2)

# A process inherits the peak memory of the one that starts it, so a small one goes between.
_METER = """import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)"""


def _python(*arguments: str, status: int = 0) -> Measured:
    line = [sys.executable, "-c", _METER, sys.executable, *arguments]
    done = subprocess.run(line, env=os.environ | {"WANDB_MODE": "offline"}, capture_output=True, text=True, check=True)
    ended, *figures = map(float, done.stdout.split())
    if ended != status:
        raise RuntimeError(f"python {' '.join(arguments)} ended with {ended:g}:\n{done.stderr}")
    return Measured(*figures)


def _fresh_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name)) / "run"


def _arguments(line: str, device: torch.device, folder: Path | None = None) -> list[str]:
    return [*line.split(), f"device={device}", f"run_dir={folder or _fresh_folder()}"]


def _command(line: str, device: torch.device, times: int = 1, status: int = 0) -> Work:
    def work() -> Measured:
        seconds, gigabytes = _python("-m", "metaopt", *_arguments(line, device), status=status)
        return Measured(times * seconds, gigabytes)

    return work


def _script(contestant: Contestant, times: int, device: torch.device) -> Work:
    """Of work that is done many `times`, two seconds' worth is measured and scaled."""
    once = contestant(device)
    if times > 1:
        once()

    def work() -> Measured:
        start = _python("-c", f"import torch; torch.optim.SGD([torch.zeros(1, device='{device}')])").seconds
        calls = [measure(once, device)]
        while len(calls) < times and sum(call.seconds for call in calls) < 2:
            calls.append(measure(once, device))
        return Measured(start + times * sum(call.seconds for call in calls) / len(calls))

    return work


def _race(name: str, size: str, line: str, peer: str, contestant: Contestant, times: int = 1) -> Race:
    return Race(f"cli/{name}", size, partial(_command, line), {peer: partial(_script, contestant, times)}, once=True)


def _logging(device: torch.device) -> Work:
    """The part of the default run that goes to offline W&B, metrics.jsonl and checkpoints."""
    from metaopt.cli import job, main
    from metaopt.training import checkpoints, trainer

    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            value = function(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return value

        return call

    def work() -> Measured:
        parts = [(job.WandbLogger, name) for name in ("__init__", "log", "close")]
        with ExitStack() as stack, redirect_stdout(sys.stderr), patch.dict(os.environ, WANDB_MODE="offline"):
            for owner, name in [*parts, (trainer, "append"), (checkpoints, "save")]:
                stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
            if status := main.main(_arguments("train", device)):
                sys.exit(status)
        return Measured(sum(spent))

    return work


def _port_until_its_best(record: Path, device: torch.device) -> Work:
    """The compiled port trains, and is validated as `train` validates. That is not counted in its time."""
    lstm = MetaUpdate().lstm(True, device)
    update, method = MetaUpdate().updates(lstm, device), Method(CoordinatewiseLSTM(scale=0.01))
    exam = Exam(MNIST().to(device), "validation", 8, 100, purpose="validate")
    method.bind(exam.task)
    update()

    def validation() -> float:
        layers = [[cell.weight_ih, cell.weight_hh, cell.bias_ih + cell.bias_hh] for cell in lstm.cells]
        for matrix, parts in zip(method.rule.lstm.matrices(), [*layers, [*lstm.head.parameters()]], strict=True):
            matrix.copy_(torch.column_stack(parts).detach())
        return exam.validate(method)

    def work() -> Measured:
        seconds, curve = 0.0, []
        while seconds < 60 * PORT_MINUTES:
            seconds += sum(measure(update, device).seconds for _ in range(50))
            curve.append((validation(), seconds))
        best, seconds = min(curve)
        record.write_text(str(best))
        print(f"The port's best validation loss is {best:.4f}.", file=sys.stderr)
        return Measured(seconds)

    return work


def _recipe_until_the_ports_best(record: Path, device: torch.device) -> Work:
    """Our own validations are counted."""

    def work() -> Measured:
        folder, best = _fresh_folder(), float(record.read_text())
        line = "train task=mnist logger=none evaluation.tasks=0 trainer.validate_every=250"
        gigabytes = _python("-m", "metaopt", *_arguments(line, device, folder)).gigabytes
        logged = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        reached = (x["seconds"] for x in logged if x.get("validation") is not None and x["validation"] <= best)
        return Measured(next(reached, float("inf")), gigabytes)

    return work


def _alone(name: str, size: str, ours: Contestant, target: Target | None) -> Race:
    return Race(f"cli/{name}", size, ours, target=target, once=True)


def races() -> Iterator[Race]:
    yield _alone("help", "`--help`", partial(_command, "--help"), within(1))
    yield _alone("error", "a mistyped key", partial(_command, "train trainer.updats=1", status=2), within(1))
    yield _alone("first_step", "one meta-update on MNIST", partial(_command, f"{EXACT} trainer.updates=1"), within(5))
    for size, n in ("small", 20), ("usual", 200):
        line, port = f"{EXACT} trainer.updates={n}", partial(MetaUpdate().port, True)
        yield _race(f"train/{size}", f"{n} exact meta-updates on MNIST", line, "compiled", port, n)
    line = f"train task=omniglot task.precision=float32 trainer.horizon=1 trainer.updates=100 {BARE}"
    peer = partial(
        few_shot.learn2learn,
        "MAML",
        True,
        few_shot.Setting(Omniglot, queries=3, steps=1, meta_batch=8, network=few_shot.WIDE),
    )
    yield _race("maml/usual", "100 meta-updates on Omniglot", line, "learn2learn", peer, 100)
    for size, n in ("small", 3), ("usual", 32), ("tenfold", 320):
        line = f"evaluate task=mnist optimizer=adam logger=none evaluation.tasks={n}"
        loop = partial(hand_designed.loop_on_mnist, [torch.optim.Adam], 20)
        yield _race(f"evaluate/{size}", f"Adam on {n} MNIST MLPs", line, "torch.optim", loop, n)
    line = f"compare task=mnist optimizers=[{','.join(hand_designed.TUNED)}] logger=none evaluation.tasks=12"
    loop = partial(hand_designed.loop_on_mnist, hand_designed.GRID, 20)
    yield _race("compare/usual", "4 rules tuned on 4 MNIST MLPs, scored on 12", line, "torch.optim", loop, 5)
    apart = {"separate commands": partial(_command, SHORT, times=32)}
    swept = partial(_command, f"{SHORT} -m seed=range(32)")
    yield Race("cli/sweep", "32 short jobs on quadratics", swept, apart, speed_up(3), once=True)
    whole, share = {"the whole run": partial(_command, "train")}, speed_up(100 / 3, "under 3%")
    yield Race("cli/logging", "logging and checkpoints of `metaopt train`", _logging, whole, share, once=True)
    for name, size, line, target in (
        ("short", "horizon 100", "trainer.updates=50", None),
        ("long", "horizon 1,000", "trainer.updates=50 trainer.horizon=1000", None),
        ("million", "1,001,710 weights", "trainer.updates=6 optimizee.width=1260", _UNDER_2_GB),
    ):
        line = f"train task=mnist trainer.unroll=20 {BARE} {line}"
        yield _alone(f"memory/{name}", f"MNIST at unroll 20, {size}", partial(_command, line), target)
    size, record = f"MNIST, until the port's best of {PORT_MINUTES} minutes", Path(SCRATCH.name, "best")
    ours, port = partial(_recipe_until_the_ports_best, record), partial(_port_until_its_best, record)
    yield Race("long/recipe", size, ours, {"compiled": port}, speed_up(10), once=True)
