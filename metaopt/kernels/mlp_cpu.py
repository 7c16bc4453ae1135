"""A small MLP's cross-entropy on a CPU: the loss and gradient in one call, or the Hessian's product with a direction.

Autograd spends most of such a step on its own bookkeeping. Here a *stack* holds some values and, for the Hessian, a
second plane with their derivatives along the direction (Pearlmutter 1994). Stacks of units are [planes, units, batch].
"""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.mlp import ACTIVATIONS
from metaopt.kernels.sharing import next_job, tallies
from metaopt.kernels.simd import (
    FLUSHING,
    HALF,
    LANES,
    Array,
    Vector,
    at_least,
    compiled,
    exp,
    float_mode,
    if_equal,
    if_greater,
    inlined,
    load,
    load_some,
    parallel,
    splat,
    store,
    store_some,
    tanh,
)
from metaopt.kernels.simd_blocks import add_dot_products, add_product, multiply, transpose

Planes = tuple[Array, Array]  # The weights, and the direction.

_SIGMOID, _TANH = 0, 1
_WORTH_SHARING = 2**17  # Weights times examples.
_WORTH_TRANSPOSING = 48  # Units. Products are faster on transposed images, but few units do not repay that.


@simd.allocating
def _transposed(stack: Array) -> Array:
    planes, rows, columns = stack.shape
    out = simd.unset((planes, columns, rows))
    for plane in range(planes):
        if min(rows, columns) < HALF:
            for row in range(rows):
                for column in range(columns):
                    out[plane, column, row] = stack[plane, row, column]
        else:
            transpose((stack[plane], np.intp(0), columns), rows, columns, (out[plane], np.intp(0), rows))
    return out


@compiled
def _copy(source: Array, target: Array) -> None:
    for at in range(0, source.size, LANES):
        store_some(target, at, source.size - at, load_some(source, at, source.size - at))


@compiled
def _add_layer(weights: Planes, start: int, across: int, along: int, stack: Array, out: Array) -> None:
    """The product rule: plane p of the weights times plane q of the stack adds to plane p + q."""
    (planes, units, batch), depth = out.shape, stack.shape[1]
    for p in range(planes):
        for q in range(planes - p):
            matrix, below = (weights[p], start, across, along), (stack, q * depth * batch, batch)
            add_product(matrix, units, depth, below, (out, (p + q) * units * batch, batch), batch)


@inlined
def _slopes(activation: int, y: Vector) -> tuple[Vector, Vector]:
    """The activation's derivative where its value is y, and how that changes with y."""
    if activation == _SIGMOID:
        return y * (1 - y), 1 - y - y
    if activation == _TANH:
        return 1 - y * y, y * -2
    return if_greater(y, 0, 1, 0), splat(0)


@compiled
def _activate(activation: int, stack: Array) -> None:
    size = stack[0].size
    for at in range(0, size, LANES):
        z = load_some(stack, at, size - at)
        # `simd.sigmoid` would be faster, but has no relative accuracy where a unit is nearly off.
        y = 1 / (1 + exp(0 - z)) if activation == _SIGMOID else tanh(z) if activation == _TANH else at_least(z, 0)
        store_some(stack, at, size - at, y)
        if len(stack) > 1:
            store_some(stack, size + at, size - at, load_some(stack, size + at, size - at) * _slopes(activation, y)[0])


@compiled
def _activate_backward(activation: int, stack: Array, d: Array) -> None:
    size = stack[0].size
    for at in range(0, size, LANES):
        count = size - at
        (slope, bend), d_y = _slopes(activation, load_some(stack, at, count)), load_some(d, at, count)
        store_some(d, at, count, d_y * slope)
        if len(stack) > 1:
            bent = d_y * bend * load_some(stack, size + at, count)
            store_some(d, size + at, count, load_some(d, size + at, count) * slope + bent)


@compiled
def _cross_entropy(logits: Array, labels: Array, spare: Array) -> float:
    """The mean loss. The logits are overwritten with its gradient. `spare` is room for two vectors."""
    (planes, _, batch), size, loss = logits.shape, logits[0].size, 0.0
    for first in range(0, batch, LANES):
        count, top, total, mean = min(LANES, batch - first), splat(-np.inf), splat(0), splat(0)
        for at in range(first, size, batch):
            top = at_least(load_some(logits, at, count), top)
        store(spare, 0, top)
        for n in range(count):
            loss += spare[0, n] - logits[0, labels[first + n], first + n]
        for at in range(first, size, batch):
            weight = exp(load_some(logits, at, count) - top)
            store_some(logits, at, count, weight)
            total, mean = total + weight, mean + weight * load_some(logits, (planes - 1) * size + at, count)
        store(spare, 0, total)
        for n in range(count):
            loss, spare[1, n] = loss + math.log(spare[0, n]), labels[first + n]
        for at in range(first, size, batch):
            share = load_some(logits, at, count) / total
            store_some(logits, at, count, (share - if_equal(load(spare, 1), at // batch, 1, 0)) * (1 / batch))
            if planes > 1:
                change = load_some(logits, size + at, count) - mean / total
                store_some(logits, size + at, count, share * change * (1 / batch))
    return loss / batch


@simd.in_any_order
def _total(values: Array) -> np.float32:
    total = np.float32(0)
    for at in range(len(values)):
        total += values[at]
    return total


@simd.allocating
def _row(
    weights: Planes, planes: int, sizes: Array, activation: int, images: Array, labels: Array, sums: Array, out: Array
) -> float:
    """Puts the gradient's last plane in `out`. One plane leaves the first layer's `sums` for a later call with two."""
    batch, start, zero, one, mode = len(labels), 0, np.intp(0), np.intp(1), float_mode(FLUSHING)
    stacks = [images.reshape(1, batch, -1)]  # Unlike the others, it has the batch before the units.
    for layer in range(len(sizes) - 1):
        fan_in, units = sizes[layer], sizes[layer + 1]
        stack = simd.unset((planes, units, batch))
        for plane in range(planes):
            for unit in range(units):
                stack[plane, unit].fill(weights[plane][start + units * fan_in + unit])
        if layer:
            _add_layer(weights, start, fan_in, one, stacks[-1], stack)
        else:
            if units < _WORTH_TRANSPOSING:
                add_dot_products(weights[planes - 1], units, images, stack[planes - 1])
            else:
                below, above = (_transposed(stacks[0]), zero, batch), (stack, (planes - 1) * units * batch, batch)
                add_product((weights[planes - 1], zero, fan_in, one), units, fan_in, below, above, batch)
            _copy(*((sums, stack[0]) if planes > 1 else (stack[0], sums)))
        if layer < len(sizes) - 2:
            _activate(activation, stack)
        stacks.append(stack)
        start += units * (fan_in + 1)
    d = stacks[-1]
    loss = _cross_entropy(d, labels, simd.aligned((2, LANES)))
    for layer in range(len(sizes) - 2, -1, -1):
        fan_in, units = sizes[layer], sizes[layer + 1]
        start -= units * (fan_in + 1)
        inputs = _transposed(stacks[layer]) if layer else stacks[0]
        for plane in range(len(inputs)):
            left = d, (planes - 1 - plane) * units * batch, batch, one
            right = inputs, plane * batch * fan_in, fan_in
            multiply(left, units, batch, right, (out, start, fan_in), fan_in, plane > 0)
        for unit in range(units):
            out[start + units * fan_in + unit] = _total(d[planes - 1, unit])
        if layer:
            d_below = simd.aligned((planes, fan_in, batch))
            _add_layer(weights, start, one, fan_in, d, d_below)
            _activate_backward(activation, stacks[layer], d_below)
            d = d_below
    float_mode(mode)
    return loss


@compiled
def _average(out: Array, first: int, parts: int, start: int, end: int) -> None:
    mean = out[first, start:end]
    for part in range(1, parts):
        other, share = out[first + part, start:end], np.float32(1 / (part + 1))
        for at in range(len(mean)):
            mean[at] += share * (other[at] - mean[at])


@parallel
def _rows(params: Array, directions: Array, sizes: Array, activation: int, images: Array, labels: Array,
          sums: Array, out: Array, losses: Array, taken: Array) -> None:  # fmt: skip
    """Each row has one or more consecutive *parts* of a batch. Its first part's results become the row's."""
    parts, planes = len(out) // len(params), 1 + (len(directions) > 0)
    sharing = len(params) * parts // len(images)
    for thread in prange(len(taken)):
        job = next_job(taken, np.intp(thread), len(out))
        while job >= 0:
            row, part = divmod(job, parts)
            own = row // sharing * parts + part
            weights = params[row], directions[row] if planes > 1 else params[row]
            losses[job, 0] = _row(weights, planes, sizes, activation, images[own], labels[own], sums[job], out[job])
            job = next_job(taken, np.intp(thread), len(out))
    if parts > 1:
        for job in prange(len(out)):
            (row, part), size = divmod(np.intp(job), parts), out.shape[1]
            _average(out, row * parts, parts, part * size // parts, (part + 1) * size // parts)
        for first in range(0, len(out), parts):
            _average(losses, first, parts, np.intp(0), np.intp(1))


class Derivatives:
    """Of each row's loss at weights [rows, P]. Inputs are [problems, batch, ...]; consecutive rows share one."""

    def __init__(self, sizes: list[int], activation: str, inputs: Tensor, labels: Tensor, params: Tensor) -> None:
        self.params, images, answers = (np.ascontiguousarray(x.numpy(force=True)) for x in (params, inputs, labels))
        if answers.view(np.uint64).max() >= sizes[-1]:
            raise IndexError(f"Labels must lie in 0 … {sizes[-1] - 1}.")
        (rows, size), (problems, batch), threads = self.params.shape, answers.shape, simd.threads()
        self.parts = 1  # Threads that have no row of their own take a part of a batch.
        if size * batch >= _WORTH_SHARING:
            self.parts = math.gcd(max(1, threads // rows), batch // math.gcd(batch, LANES))
        images, answers = (
            images.reshape(problems * self.parts, batch // self.parts, sizes[0]),
            answers.reshape(problems * self.parts, -1),
        )
        sums = np.empty((rows * self.parts, sizes[1], batch // self.parts), np.float32)
        self.arguments = np.array(sizes), ACTIVATIONS.index(activation), images, answers, sums

    def gradient(self) -> tuple[Tensor, Tensor]:
        """The losses, and their gradients."""
        return self._run(self.params[:0])

    def hessian_times(self, directions: Tensor) -> Tensor:
        """It follows `gradient`, whose first layer it reuses."""
        return self._run(np.ascontiguousarray(directions.numpy(force=True)))[1]

    def _run(self, directions: Array) -> tuple[Tensor, Tensor]:
        (rows, size), parts = self.params.shape, self.parts
        losses, out = (torch.empty(rows * parts, n, dtype=torch.float32, device="cpu") for n in (1, size))
        _rows(self.params, directions, *self.arguments, out.numpy(), losses.numpy(), tallies())
        return losses[::parts, 0], out[::parts]
