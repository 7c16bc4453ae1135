"""What the benchmarks share: timing side by side, and printing a table."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from metaopt.optimizers import Adam
from metaopt.tasks import Task
from metaopt.training import Estimator, Method, Trainer
from metaopt.training.meta_step import MetaStep

Work = Callable[[], object]


def options(description: str | None, *cases: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    chosen = parser.parse_args()
    torch.manual_seed(0)
    cpu = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if chosen.device.type == 'cuda' else cpu}\n")
    return chosen


def median_seconds(*works: Work, warmup: int = 1, rounds: int = 3, seconds: float = 3.0) -> list[float]:
    """The contestants take turns, so that a busy machine slows all alike."""
    for work in works * warmup:
        work()
    times: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < rounds or time.perf_counter() < deadline:
        times.append([_seconds(work) for work in works])
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def print_header(*names: str) -> None:
    print(f"| {' | '.join(names)} |\n| --- |{' ---: |' * (len(names) - 1)}", flush=True)


def print_race(name: str, seconds: list[float]) -> None:
    """metaopt's time comes last, and is set against the fastest of the others."""
    *peers, ours = seconds
    print(f"| {name} | {' | '.join(f'{1e3 * x:,.1f}' for x in seconds)} | {min(peers) / ours:.1f}x |", flush=True)


def meta_update(task: Task, method: Method, estimator: Estimator, horizon: int, unroll: int, meta_batch: int) -> Work:
    """What the trainer does once an update: draw problems, unroll, differentiate, and step with Adam."""
    trainer = Trainer(updates=1, horizon=horizon, unroll=unroll, meta_batch=meta_batch)
    source = trainer.source(task, method, estimator)
    step = MetaStep(method, Adam())
    return lambda: step(source(), 0.0)
