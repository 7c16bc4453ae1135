"""The two passes of `features.step` on a CPU, over *tiles*: a vector's worth of one row of the matrix."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange

from metaopt.kernels import simd
from metaopt.kernels.features_plain import (
    GUARD,
    NO_GRADIENT,
    NORM_GUARD,
    OF_LINES,
    OF_WEIGHTS,
    STILL,
    Matrix,
    Network,
    Stepped,
)
from metaopt.kernels.simd import (
    FLUSHING,
    LANES,
    Array,
    at_least,
    exp,
    float_mode,
    inlined,
    load,
    load_at,
    load_some,
    multiply_add,
    parallel,
    splat,
    sqrt,
    store,
    store_at,
    store_some,
)

Sources = tuple[Any, ...]  # Weights, gradient, new moments, unit, and the features of rows and of columns.
_WEIGHTS_A_JOB = 2**13  # Fixed, so that sums do not depend on the number of threads.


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
def _add_layer(weights: Array, b: int, inputs: int, x: Array, out: Array, least: float) -> None:
    """Four units at a time, with a ReLU if `least` is 0. A block that runs past the last unit repeats it."""
    last = weights.shape[1] - 1
    for top in range(0, last + 1, 4):
        i = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        sums = load(out, i[0]), load(out, i[1]), load(out, i[2]), load(out, i[3])
        w0, w1, w2, w3 = weights[b, i[0]], weights[b, i[1]], weights[b, i[2]], weights[b, i[3]]
        for k in range(inputs):
            sums = multiply_add(sums, (w0[k], w1[k], w2[k], w3[k]), load(x, k))
        for n in range(4):
            store(out, i[n], at_least(sums[n], least))


@inlined
def _next_layer(weights: Array, b: int, x: Array, out: Array, least: float) -> None:
    width = weights.shape[2] - 1
    for unit in range(weights.shape[1]):
        store(out, unit, splat(weights[b, unit, width]))
    _add_layer(weights, b, width, x, out, least)


@inlined
def _job_rows(job: int, jobs: int, rows: int) -> tuple[int, int, int]:
    part = job % jobs
    return job // jobs, part * rows // jobs, (part + 1) * rows // jobs


@simd.allocating
def _update_job(sources: Sources, old: Array, rates: Array, job: int, jobs: int, all_sums: Array) -> None:
    grad, moments, x, sums = sources[1], sources[2], simd.aligned((OF_WEIGHTS, LANES)), all_sums[job]
    _, rows, columns = grad.shape
    (b, first, end), mode = _job_rows(job, jobs, rows), float_mode(FLUSHING)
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
    float_mode(mode)


@simd.allocating
def _outputs_job(sources: Sources, biases: Sources, layers: Sources, job: int, jobs: int, out: Array) -> None:
    (_, rows, columns), width = out.shape, layers[0].shape[1]
    x, hidden = simd.aligned((OF_WEIGHTS + width, LANES)), simd.aligned((OF_WEIGHTS + width, LANES))
    (b, first, end), mode = _job_rows(job, jobs, rows), float_mode(FLUSHING)
    for r in range(first, end):
        for c in range(0, columns, LANES):
            count = min(LANES, columns - c)
            _features(sources, b, r, c, count, x)
            for unit in range(width):
                store(
                    hidden, unit, load_some(biases[1], (b * width + unit) * columns + c, count) + biases[0][b, unit, r]
                )
            _add_layer(layers[0], b, OF_WEIGHTS, x, hidden, 0.0)
            _next_layer(layers[1], b, hidden, x, 0.0)
            _next_layer(layers[2], b, x, hidden, -np.inf)
            d = load(hidden, 0) * exp(load(hidden, 1)) if layers[2].shape[1] > 1 else load(hidden, 0)
            store_some(out, (b * rows + r) * columns + c, count, d)
    float_mode(mode)


@simd.allocating
def _measure(grad: Array, lines: Array, rates: Array) -> tuple[Array, ...]:
    """As `features_plain.measure`."""
    count, rows, columns = grad.shape
    new, unit, recent = np.empty_like(lines), np.empty(count, np.float32), np.zeros((count, 2), np.float32)
    by_row, by_column = np.empty((count, 6, rows), np.float32), np.empty((count, 6, columns), np.float32)
    for b in range(count):
        sums, lanes, total = simd.aligned((rows + columns + LANES,)), simd.aligned((LANES,)), 0.0
        for r in range(rows):
            along = splat(0)
            for c in range(0, columns, LANES):
                g = load_some(grad, (b * rows + r) * columns + c, min(LANES, columns - c))
                along = along + g * g
                store_at(sums, rows + c, load_at(sums, rows + c) + g * g)
            store(lanes, 0, along)
            sums[r] = lanes.sum()
        for line in range(rows + columns):
            mean = sums[line] / (columns if line < rows else rows)
            for k in range(3):
                new[b, k, line] = lines[b, k, line] + (mean - lines[b, k, line]) * rates[b, 4 + k]
            total += new[b, 2, line] / (rows + columns)
        total = total if total > NO_GRADIENT else 1.0
        unit[b] = 1 / math.sqrt(total)
        for features, first in (by_row, np.intp(0)), (by_column, rows):
            for k in range(3):
                for line in range(features.shape[2]):
                    features[b, k, line] = new[b, k, first + line] / total
                    features[b, 3 + k, line] = np.float32(1) / math.sqrt(features[b, k, line] + np.float32(GUARD))
        for k in range(2):
            recent[b, k] = by_row[b, k].sum() / rows
    return new, unit, by_row, by_column, recent


@simd.allocating
def _fold(sums: Array, by_row: Array, by_column: Array, recent: Array, first: Array, head: Array) -> tuple[Array, ...]:
    """The features' mean squares; then the first layer with their normalisers and its biases, and the head."""
    (count, width, _), rows, columns = first.shape, by_row.shape[2], by_column.shape[2]
    squares, scaled = np.empty((count, OF_WEIGHTS), np.float32), np.empty((count, width, OF_WEIGHTS), np.float32)
    biases = np.zeros((count, width, rows), np.float32), np.zeros((count, width, columns), np.float32)
    jobs, gated = len(sums) // count, head.copy()
    for b in range(count):
        for k in range(OF_WEIGHTS):
            total = 0.0
            for job in range(b * jobs, (b + 1) * jobs):
                total += sums[job, k].sum()
            squares[b, k] = total / (rows * columns)
            for unit in range(width):
                scaled[b, unit, k] = first[b, unit, k] / math.sqrt(squares[b, k] + NORM_GUARD)
        for k in range(OF_LINES):
            side, total = k // 6, 0.0
            feature = (by_row, by_column)[side][b, k % 6]
            for x in feature:
                total += x * x
            for unit in range(width):
                weight = np.float32(first[b, unit, OF_WEIGHTS + k] / math.sqrt(total / len(feature) + NORM_GUARD))
                bias, constant = biases[side][b, unit], first[b, unit, -1] if k == 0 else np.float32(0)
                for line in range(len(feature)):
                    bias[line] += weight * feature[line] + constant
        if not recent[b, 0] > STILL:
            gated[b].fill(0)
    return squares, biases[0], biases[1], scaled, gated


@parallel
def _step(params: Array, grad: Array, old: Array, lines: Array, rates: Array, first: Array, second: Array, head: Array,
          moments: Array, out: Array) -> tuple[Array, ...]:  # fmt: skip
    """Waking threads would take a small matrix longer than its work."""
    count, rows, columns = grad.shape
    jobs = min(rows, -(-rows * columns // _WEIGHTS_A_JOB))  # For each matrix.
    alone, sums = count * jobs == 1, simd.aligned((count * jobs, OF_WEIGHTS, LANES))
    new_lines, unit, by_row, by_column, recent = _measure(grad, lines, rates)
    if alone:
        _update_job((params, grad, moments, unit, by_row, by_column), old, rates, np.intp(0), jobs, sums)
    else:
        for job in prange(count * jobs):
            _update_job((params, grad, moments, unit, by_row, by_column), old, rates, np.intp(job), jobs, sums)
    squares, row_bias, column_bias, scaled, gated = _fold(sums, by_row, by_column, recent, first, head)
    if alone:
        sources = params, grad, moments, unit, by_row, by_column
        _outputs_job(sources, (row_bias, column_bias), (scaled, second, gated), np.intp(0), jobs, out)
    else:
        for job in prange(count * jobs):
            shared = params, grad, moments, unit, by_row, by_column
            _outputs_job(shared, (row_bias, column_bias), (scaled, second, gated), np.intp(job), jobs, out)
    return new_lines, squares, recent


def step(matrix: Matrix, network: Network, in_place: bool = False) -> Stepped:
    """As `features.step`. It is one compiled call, since a small tensor's time would go to torch's calls."""
    _, grad, old, *_ = arrays = [x.contiguous().numpy() for x in (*matrix, *network)]
    out, moments = np.empty_like(grad), old if in_place else np.empty_like(old)
    simd.threads()
    return Stepped(*map(torch.from_numpy, (out, moments, *_step(*arrays, moments, out))))
