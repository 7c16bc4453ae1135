"""A small MLP's cross-entropy on a CPU: the loss and gradient in one call, or the Hessian's product with a direction.

Autograd spends most of such a step on its own bookkeeping. Here a *stack* holds some values and, for the Hessian, a
second plane with their derivatives along the direction (Pearlmutter 1994). Stacks of units are [planes, units, batch].
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.mlp import ACTIVATIONS
from metaopt.kernels.simd import HALF, LANES, Array, compiled, inlined, parallel
from metaopt.kernels.simd_blocks import add_dot_products, add_product, transpose

Planes = tuple[Array, Array]  # The weights, and the direction.

_SIGMOID, _TANH = 0, 1
_WORTH_SHARING = 2**17  # Weights times examples.
_ZERO: Any = np.float32(0)  # A plain number would make numba compute in float64.
_ONE: Any = np.float32(1)


@simd.allocating
def _transposed(stack: Array) -> Array:
    planes, rows, columns = stack.shape
    out = simd.aligned((planes, columns, rows))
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
    for at in range(source.size):
        target.flat[at] = source.flat[at]


@compiled
def _add_layer(weights: Planes, start: int, across: int, along: int, stack: Array, out: Array) -> None:
    """The product rule: plane p of the weights times plane q of the stack adds to plane p + q."""
    (planes, units, batch), depth = out.shape, stack.shape[1]
    for p in range(planes):
        for q in range(planes - p):
            matrix, below = (weights[p], start, across, along), (stack, q * depth * batch, batch)
            add_product(matrix, units, depth, below, (out, (p + q) * units * batch, batch), batch)


@inlined
def _slopes(activation: int, y: float) -> tuple[float, float]:
    """The activation's derivative where its value is y, and how that changes with y."""
    if activation == _SIGMOID:
        return y * (_ONE - y), _ONE - y - y
    if activation == _TANH:
        return _ONE - y * y, -y - y
    return _ONE if y > 0 else _ZERO, _ZERO


@compiled
def _activate(activation: int, stack: Array) -> None:
    for unit in range(stack.shape[1]):
        for n in range(stack.shape[2]):
            z = stack[0, unit, n]
            if activation == _SIGMOID:
                y = _ONE / (_ONE + math.exp(-z))
            else:
                y = math.tanh(z) if activation == _TANH else _ZERO if z < 0 else z
            stack[0, unit, n] = y
            if len(stack) > 1:
                stack[1, unit, n] *= _slopes(activation, y)[0]


@compiled
def _activate_backward(activation: int, stack: Array, d: Array) -> None:
    for unit in range(stack.shape[1]):
        for n in range(stack.shape[2]):
            slope, bend = _slopes(activation, stack[0, unit, n])
            if len(stack) > 1:
                d[1, unit, n] = d[1, unit, n] * slope + d[0, unit, n] * bend * stack[1, unit, n]
            d[0, unit, n] *= slope


@compiled
def _cross_entropy(logits: Array, labels: Array) -> float:
    """The mean loss. The logits are overwritten with its gradient."""
    planes, classes, batch = logits.shape
    loss = 0.0
    for n in range(batch):
        top, total, mean = logits[0, 0, n], _ZERO, _ZERO
        for c in range(classes):
            top = max(top, logits[0, c, n])
        loss += top - logits[0, labels[n], n]
        for c in range(classes):
            logits[0, c, n] = math.exp(logits[0, c, n] - top)
            total += logits[0, c, n]
            mean += logits[0, c, n] * logits[planes - 1, c, n]
        loss += math.log(total)
        for c in range(classes):
            share = logits[0, c, n] / total
            logits[0, c, n] = (share - np.float32(c == labels[n])) / np.float32(batch)
            if planes > 1:
                logits[1, c, n] = share * (logits[1, c, n] - mean / total) / np.float32(batch)
    return loss / batch


@simd.allocating
def _row(
    weights: Planes, planes: int, sizes: Array, activation: int, images: Array, labels: Array, sums: Array, out: Array
) -> float:
    """Adds the gradient's last plane to `out`. One plane leaves the first layer's `sums` for a later call with two."""
    batch, start = len(labels), 0
    stacks = [images.reshape(1, batch, -1)]  # Unlike the others, it has the batch before the units.
    for layer in range(len(sizes) - 1):
        fan_in, units = sizes[layer], sizes[layer + 1]
        stack = simd.aligned((planes, units, batch))
        for plane in range(planes):
            for unit in range(units):
                stack[plane, unit].fill(weights[plane][start + units * fan_in + unit])
        if layer:
            _add_layer(weights, start, fan_in, np.intp(1), stacks[-1], stack)
        else:
            add_dot_products(weights[planes - 1], units, images, stack[planes - 1])
            _copy(*((sums, stack[0]) if planes > 1 else (stack[0], sums)))
        if layer < len(sizes) - 2:
            _activate(activation, stack)
        stacks.append(stack)
        start += units * (fan_in + 1)
    d = stacks[-1]
    loss = _cross_entropy(d, labels)
    for layer in range(len(sizes) - 2, -1, -1):
        fan_in, units = sizes[layer], sizes[layer + 1]
        start -= units * (fan_in + 1)
        below = _transposed(stacks[layer]) if layer else stacks[0]
        for plane in range(len(below)):
            above = d, (planes - 1 - plane) * units * batch, batch, np.intp(1)
            add_product(above, units, batch, (below, plane * batch * fan_in, fan_in), (out, start, fan_in), fan_in)
        for unit in range(units):
            out[start + units * fan_in + unit] = d[planes - 1, unit].sum()
        if layer:
            d_below = simd.aligned((planes, fan_in, batch))
            _add_layer(weights, start, np.intp(1), fan_in, d, d_below)
            _activate_backward(activation, stacks[layer], d_below)
            d = d_below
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
          sums: Array, out: Array, losses: Array) -> None:  # fmt: skip
    """Each row has one or more consecutive *parts* of a batch. Its first part's results become the row's."""
    parts, planes = len(out) // len(params), 1 + (len(directions) > 0)
    sharing = len(params) * parts // len(images)
    for job in prange(len(out)):
        row, part = divmod(np.intp(job), parts)
        own = row // sharing * parts + part
        weights = params[row], directions[row] if planes > 1 else params[row]
        out[job].fill(0)
        losses[job, 0] = _row(weights, planes, sizes, activation, images[own], labels[own], sums[job], out[job])
    if parts > 1:
        for job in prange(len(out)):
            (row, part), size = divmod(np.intp(job), parts), out.shape[1]
            _average(out, row * parts, parts, part * size // parts, (part + 1) * size // parts)
        for first in range(0, len(out), parts):
            _average(losses, first, parts, np.intp(0), np.intp(1))


class Derivatives:
    """Of each row's loss at weights [rows, P]. Inputs are [problems, batch, features]; consecutive rows share one."""

    def __init__(self, sizes: list[int], activation: str, inputs: Tensor, labels: Tensor, params: Tensor) -> None:
        self.params, images, answers = (np.ascontiguousarray(x.numpy(force=True)) for x in (params, inputs, labels))
        if answers.view(np.uint64).max() >= sizes[-1]:
            raise IndexError(f"Labels must lie in 0 … {sizes[-1] - 1}.")
        (rows, size), (problems, batch, features), threads = self.params.shape, images.shape, simd.threads()
        self.parts = 1  # Threads that have no row of their own take a part of a batch.
        if size * batch >= _WORTH_SHARING:
            self.parts = math.gcd(max(1, threads // rows), batch // math.gcd(batch, LANES))
        images, answers = (
            images.reshape(problems * self.parts, -1, features),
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
        _rows(self.params, directions, *self.arguments, out.numpy(), losses.numpy())
        return losses[::parts, 0], out[::parts]
