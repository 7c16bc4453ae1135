"""Times contestants side by side. Each has a process of its own, so that its peak memory is its own."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

Work = Callable[[], object]
Contestant = Callable[[torch.device], Work]  # What it does before it returns is not timed.

TURN_SECONDS, RACE_SECONDS, ROUNDS = 0.1, 1.5, 3
SLOW_SECONDS = 6.0  # A round that takes this long is not repeated.
GPU_WARM_UP = 15  # Three problems of five windows, by when every CUDA graph has been recorded.


class Measured(NamedTuple):
    """Work that measures itself returns this."""

    seconds: float
    gigabytes: float | None = None


class Target(NamedTuple):
    text: str
    met: Callable[[Measured, float], bool]  # From metaopt's figures and its speed-up.


def speed_up(least: float, text: str = "") -> Target:
    return Target(text or f"{least:g}x", lambda _, ratio: ratio >= least)


def within(most: float) -> Target:
    return Target(f"{most:g} s", lambda ours, _: ours.seconds <= most)


TWICE = speed_up(2)


@dataclass(frozen=True)
class Race:
    name: str
    size: str
    ours: Contestant
    peers: dict[str, Contestant] = field(default_factory=dict)
    target: Target | None = TWICE
    once: bool = False  # No warm-up and one round, the peers first.
    gpu_warm_up: int = GPU_WARM_UP

    def run(self, device: torch.device) -> tuple[dict[str, Measured], Measured]:
        """The contestants take turns, so that a busy machine slows all alike."""
        calls = 1 if device.type == "cpu" else self.gpu_warm_up
        with ExitStack() as stack:
            lanes = [_Lane(stack, x, device, 0 if self.once else calls) for x in [*self.peers.values(), self.ours]]
            for lane in lanes:
                lane.answer()
            rounds, began = [], time.perf_counter()
            while True:
                rounds.append([lane.turn(0 if self.once else TURN_SECONDS) for lane in lanes])
                spent = time.perf_counter() - began
                if self.once or spent > (RACE_SECONDS if len(rounds) >= ROUNDS else SLOW_SECONDS):
                    break
        *peers, ours = map(_summary, zip(*rounds, strict=True))
        return dict(zip(self.peers, peers, strict=True)), ours


def _summary(turns: list[Measured]) -> Measured:
    return Measured(statistics.median(turn.seconds for turn in turns), turns[-1].gigabytes)


class _Lane:
    def __init__(self, stack: ExitStack, contestant: Contestant, device: torch.device, warm_up: int) -> None:
        # A fork is quick, and the parent has computed nothing. But any import may have asked CUDA, which forbids one.
        context = multiprocessing.get_context("fork" if device.type == "cpu" else "spawn")
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, contestant, device, warm_up))
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)

    def answer(self) -> Measured:
        return self.pipe.recv()

    def turn(self, seconds: float) -> Measured:
        self.pipe.send(seconds)
        return self.answer()


def _serve(pipe: Connection, contestant: Contestant, device: torch.device, warm_up: int) -> None:
    torch.manual_seed(0)
    work = contestant(device)
    pipe.send([measure(work, device) for _ in range(warm_up)])
    while True:
        deadline = pipe.recv() + time.perf_counter()
        calls = [measure(work, device)]
        while time.perf_counter() < deadline:
            calls.append(measure(work, device))
        pipe.send(_summary(calls))


def measure(work: Work, device: torch.device) -> Measured:
    start = time.perf_counter()
    result = work()
    if isinstance(result, Measured):
        return result
    if device.type == "cuda":
        torch.cuda.synchronize()
        return Measured(time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e9)
    return Measured(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)
