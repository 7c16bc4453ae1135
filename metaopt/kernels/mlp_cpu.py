"""A small MLP's cross-entropy on a CPU: the loss and gradient in one call, or the Hessian's product with a direction.

Autograd spends most of such a step on its own bookkeeping. Here a *stack* holds some values and, for the Hessian, a
second plane with their derivatives along the direction (Pearlmutter 1994). Stacks of units are [planes, units, batch].
"""

import math
from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.mlp import ACTIVATIONS
from metaopt.kernels.simd import HALF, LANES, Array, compiled, inlined, parallel
from metaopt.kernels.simd_blocks import add_product, transpose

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
def _add_layer(weights: Array, start: int, across: int, along: int, stack: Array, out: Array) -> None:
    """The product rule: plane p of the weights times plane q of the stack adds to plane p + q."""
    (planes, units, batch), depth = out.shape, stack.shape[1]
    for p in range(planes):
        for q in range(min(len(stack), planes - p)):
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
    weights: Array, sizes: Array, activation: int, images: Array, inputs: Array, labels: Array, out: Array
) -> float:
    """Adds the gradient's last plane to `out`. `inputs` are the `images` transposed."""
    planes, batch, stacks, start = len(weights), len(labels), [inputs], 0
    for layer in range(len(sizes) - 1):
        fan_in, units = sizes[layer], sizes[layer + 1]
        stack = simd.aligned((planes, units, batch))
        for plane in range(planes):
            for unit in range(units):
                stack[plane, unit].fill(weights[plane, start + units * fan_in + unit])
        _add_layer(weights, start, fan_in, np.intp(1), stacks[-1], stack)
        if layer < len(sizes) - 2:
            _activate(activation, stack)
        stacks.append(stack)
        start += units * (fan_in + 1)
    d = stacks[-1]
    loss = _cross_entropy(d, labels)
    for layer in range(len(sizes) - 2, -1, -1):
        fan_in, units = sizes[layer], sizes[layer + 1]
        start -= units * (fan_in + 1)
        below = _transposed(stacks[layer]) if layer else images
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


@parallel
def _rows(
    weights: Array, sizes: Array, activation: int, images: Array, labels: Array, out: Array, losses: Array, threads: int
) -> None:
    sharing, parts = len(out) // len(images), len(out) // len(weights)
    for thread in prange(threads):
        first, end = thread * len(out) // threads, (thread + 1) * len(out) // threads
        for problem in range(first // sharing, (end + sharing - 1) // sharing):
            own = images[problem : problem + 1]
            inputs = _transposed(own)
            for row in range(max(first, problem * sharing), min(end, (problem + 1) * sharing)):
                out[row].fill(0)
                losses[row] = _row(weights[row // parts], sizes, activation, own, inputs, labels[problem], out[row])


def derivative(
    sizes: list[int], activation: str, inputs: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient for weights [rows, 1, P].

    With a direction as a second plane, [rows, 2, P], the Hessian's product with it takes the gradient's place. Inputs
    are [problems, batch, features], and consecutive rows share a problem's.
    """
    planes, images, answers = (np.ascontiguousarray(x.numpy(force=True)) for x in (weights, inputs, labels))
    if answers.view(np.uint64).max() >= sizes[-1]:
        raise IndexError(f"Labels must lie in 0 … {sizes[-1] - 1}.")
    (rows, _, size), (problems, batch, features) = planes.shape, images.shape
    parts = 1  # Threads that have no row of their own take a part of a batch.
    if rows == problems and size * batch >= _WORTH_SHARING:
        parts = math.gcd(max(1, simd.threads() // rows), batch // math.gcd(batch, LANES))
    images, answers = images.reshape(problems * parts, -1, features), answers.reshape(problems * parts, -1)
    losses, out = weights.new_empty(rows * parts), weights.new_empty(rows * parts, size)
    threads = min(simd.threads(), len(out))
    _rows(planes, np.array(sizes), ACTIVATIONS.index(activation), images, answers, out.numpy(), losses.numpy(), threads)
    if parts == 1:
        return losses, out
    mean, *others = out.view(rows, parts, size).unbind(1)
    for seen, part in enumerate(others, 2):  # Far faster than a mean over so short an axis.
        mean = mean.lerp(part, 1 / seen)
    return losses.view(rows, parts).mean(1), mean
