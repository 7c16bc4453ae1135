"""The time that the cores need for multiply-adds alone, with every operand in the nearest cache."""

import numba
import numpy as np
import torch
from racing import Work

from metaopt.kernels import simd
from metaopt.kernels.sharing import next_job, tallies
from metaopt.kernels.simd_blocks import TALL, times_rows

ROWS, DEPTH = 2 * TALL, 128  # Whole blocks, so that no row is done twice.
JOB = 32  # Products. Threads share these as the kernels' do, so that a slow core holds up no other.


@numba.njit(parallel=True)
def _multiply(products: int, taken: np.ndarray) -> float:
    total = 0.0
    for thread in numba.prange(len(taken)):
        weights, tile = simd.aligned((ROWS * DEPTH,)), simd.aligned((DEPTH + ROWS, simd.LANES))
        while next_job(taken, np.intp(thread), products // JOB) >= 0:
            for _ in range(JOB):
                times_rows((weights, 0, DEPTH, 1), ROWS, DEPTH, tile, 0, tile, DEPTH)
        total += tile[DEPTH, 0]
    return total


def at_peak(multiply_adds: int, device: torch.device) -> Work:
    if device.type != "cpu":
        raise ValueError("The arithmetic limit is measured for CPUs alone.")
    return lambda: _multiply(multiply_adds // (ROWS * DEPTH * simd.LANES), tallies())
