"""Shares numbered jobs among threads that may not be equally fast, as on a hybrid CPU or beside another process.

Each thread has a run of consecutive jobs, whose data may still be in its cache. It then helps with its neighbours'.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from metaopt.kernels import simd
from metaopt.kernels.simd import Array, compiled

_RUNS_A_THREAD = 4  # Looking through all runs would cost many threads more than it saves.


def tallies() -> Array:
    """For each thread, how many jobs of its run have been taken. The rows keep them on separate cache lines."""
    return np.zeros((simd.threads(), 16), np.intp)


@intrinsic
def _count_one(_: Any, tally: Any) -> Any:
    """Adds 1 to the first element, atomically, and returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = context.make_array(tally)(context, builder, args[0]).data
        return builder.atomic_rmw("add", first, context.get_constant(types.intp, 1), "monotonic")

    return types.intp(tally), emit


@compiled
def next_job(taken: Array, thread: int, jobs: int) -> int:
    """One that no thread has taken, or -1."""
    threads = len(taken)
    for turn in range(min(threads, _RUNS_A_THREAD)):
        owner = (thread + turn) % threads
        job = owner * jobs // threads + _count_one(taken[owner])
        if job < (owner + 1) * jobs // threads:
            return job
    return -1
