"""The two passes of `features.fused_step` on a CPU, over *tiles*: a vector's worth of one row of the matrix."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.features_plain import GUARD, OF_WEIGHTS
from metaopt.kernels.simd import (
    LANES,
    Array,
    at_least,
    inlined,
    load,
    load_some,
    multiply_add,
    parallel,
    splat,
    sqrt,
    store,
    store_some,
)

Sources = tuple[Any, ...]  # Weights, gradient, new moments, unit, and the features of rows and of columns.
_WEIGHTS_A_JOB = 2**14  # Fixed, so that sums do not depend on the number of threads.


@inlined
def _features(sources: Sources, b: int, r: int, c: int, count: int, out: Array) -> None:
    params, grad, moments, units, by_row, by_column = sources
    _, rows, columns = grad.shape
    unit, plane, at = units[b], rows * columns, r * columns + c
    g = load_some(grad, b * plane + at, count) * unit
    v = load_some(moments, (4 * b + 3) * plane + at, count) * unit * unit
    adam = 1.0 / sqrt(v + GUARD)
    store(out, 0, g)
    store(out, 1, load_some(params, b * plane + at, count))
    store(out, 5, v)
    store(out, 9, splat(0))
    store_some(out, 9 * LANES, count, adam)
    for k in range(3):
        m = load_some(moments, (4 * b + k) * plane + at, count) * unit
        adafactor = load_some(by_column, (6 * b + 3 + k) * columns + c, count) * by_row[b, 3 + k, r]
        store(out, 2 + k, m)
        store(out, 6 + k, m * adam)
        store(out, 10 + k, g * adafactor)
        store(out, 13 + k, m * adafactor)


@inlined
def _add_layer(weights: Array, b: int, inputs: int, x: Array, out: Array) -> None:
    """Four units at a time. A block that runs past the last unit repeats it."""
    last = weights.shape[1] - 1
    for top in range(0, last + 1, 4):
        i = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        sums = load(out, i[0]), load(out, i[1]), load(out, i[2]), load(out, i[3])
        w0, w1, w2, w3 = weights[b, i[0]], weights[b, i[1]], weights[b, i[2]], weights[b, i[3]]
        for k in range(inputs):
            sums = multiply_add(sums, (w0[k], w1[k], w2[k], w3[k]), load(x, k))
        for n in range(4):
            store(out, i[n], sums[n])


@inlined
def _next_layer(weights: Array, b: int, x: Array, out: Array) -> None:
    width = weights.shape[2] - 1
    for unit in range(width):
        store(x, unit, at_least(load(x, unit), 0.0))
    for unit in range(weights.shape[1]):
        store(out, unit, splat(weights[b, unit, width]))
    _add_layer(weights, b, width, x, out)


@inlined
def _job_rows(job: int, jobs: int, rows: int) -> tuple[int, int, int]:
    part = job % jobs
    return job // jobs, part * rows // jobs, (part + 1) * rows // jobs


@simd.compiled
def _update_job(sources: Sources, old: Array, rates: Array, job: tuple[int, int, int], x: Array, sums: Array) -> None:
    grad, moments = sources[1], sources[2]
    (b, first, end), (_, rows, columns) = job, grad.shape
    for r in range(first, end):
        for c in range(0, columns, LANES):
            count = min(LANES, columns - c)
            g = load_some(grad, (b * rows + r) * columns + c, count)
            for k in range(4):
                at = ((4 * b + k) * rows + r) * columns + c
                before = load_some(old, at, count)
                store_some(moments, at, count, before + ((g * g if k == 3 else g) - before) * rates[b, k])
            _features(sources, b, r, c, count, x)
            for k in range(OF_WEIGHTS):
                store(sums, k, load(sums, k) + load(x, k) * load(x, k))


@simd.compiled
def _outputs_job(
    sources: Sources, biases: Sources, layers: Sources, job: tuple[int, int, int], scratch: Array, out: Array
) -> None:
    (b, first, end), (_, outputs, rows, columns) = job, out.shape
    width, x, hidden = layers[0].shape[1], scratch[0], scratch[1]
    for r in range(first, end):
        for c in range(0, columns, LANES):
            count = min(LANES, columns - c)
            _features(sources, b, r, c, count, x)
            for unit in range(width):
                store(
                    hidden, unit, load_some(biases[1], (b * width + unit) * columns + c, count) + biases[0][b, unit, r]
                )
            _add_layer(layers[0], b, OF_WEIGHTS, x, hidden)
            _next_layer(layers[1], b, hidden, x)
            _next_layer(layers[2], b, x, hidden)
            for k in range(outputs):
                store_some(out, ((b * outputs + k) * rows + r) * columns + c, count, load(hidden, k))


@parallel
def _update(params: Array, grad: Array, moments: Array, unit: Array, by_row: Array, by_column: Array,
            old: Array, rates: Array, jobs: int, sums: Array) -> None:  # fmt: skip
    for job in prange(len(sums)):
        sources, rows = (params, grad, moments, unit, by_row, by_column), _job_rows(np.intp(job), jobs, grad.shape[1])
        _update_job(sources, old, rates, rows, simd.aligned((OF_WEIGHTS, LANES)), sums[job])


@parallel
def _outputs(params: Array, grad: Array, moments: Array, unit: Array, by_row: Array, by_column: Array,
             row_bias: Array, column_bias: Array, first: Array, second: Array, head: Array,
             jobs: int, out: Array) -> None:  # fmt: skip
    for job in prange(len(grad) * jobs):
        sources, rows = (params, grad, moments, unit, by_row, by_column), _job_rows(np.intp(job), jobs, grad.shape[1])
        scratch = simd.aligned((2, OF_WEIGHTS + first.shape[1], LANES))
        _outputs_job(sources, (row_bias, column_bias), (first, second, head), rows, scratch, out)


def _jobs(grad: Tensor) -> int:
    """For each matrix."""
    simd.threads()
    return min(grad.shape[1], -(-grad[0].numel() // _WEIGHTS_A_JOB))


def _arrays(*tensors: Tensor) -> list[Array]:
    return [x.numpy(force=True) for x in tensors]


def update(sources: Sources, old: Tensor, rates: Tensor) -> Tensor:
    """Writes the new moments, and gives each feature's sum of squares, [B, OF_WEIGHTS]."""
    jobs = _jobs(sources[1])
    sums = torch.zeros(len(old), jobs, OF_WEIGHTS, LANES, dtype=old.dtype)
    _update(*_arrays(*sources, old, rates), jobs, sums.flatten(0, 1).numpy())
    return sums.sum(3).sum(1)


def outputs(sources: Sources, biases: Sources, layers: Sources) -> Tensor:
    grad = sources[1]
    out = grad.new_empty(len(grad), layers[2].shape[1], *grad.shape[1:])
    _outputs(*_arrays(*sources, *biases, *layers), _jobs(grad), out.numpy())
    return out
