"""The two passes of `features.step` on a GPU. A program takes BLOCK consecutive weights of one matrix."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value
from triton.language import tuple as Values

from metaopt.kernels.features_plain import GUARD, OF_LINES, OF_WEIGHTS, Matrix, Network, Stepped, measure, normaliser

BLOCK = tl.constexpr(256)
OPTIONS = {"enable_fp_fusion": True}
_GUARD, _FEATURES = tl.constexpr(GUARD), tl.constexpr(OF_WEIGHTS)

Sources = tuple[Tensor, ...]

_kernel = triton.jit(do_not_specialize=["rows", "columns"])


@triton.jit
def _place(rows: Value, columns: Value) -> Values:
    """The matrix, its size, and this program's weights in it."""
    size = rows * columns
    blocks = tl.cdiv(size, BLOCK)
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), size, at, at < size


@triton.jit
def _features(sources: Values, moments: Values, rows: Value, columns: Value) -> Values:
    params, grad, units, by_row, by_column = sources
    b, size, at, real = _place(rows, columns)
    unit = tl.load(units + b)
    g, v = tl.load(grad + b * size + at, real, 0.0) * unit, moments[3] * unit * unit
    m0, m1, m2 = moments[0] * unit, moments[1] * unit, moments[2] * unit
    adam = tl.where(real, tl.rsqrt(v + _GUARD), 0.0)
    by_row += (6 * b + 3) * rows + at // columns
    by_column += (6 * b + 3) * columns + at % columns
    p0 = tl.load(by_row, real, 0.0) * tl.load(by_column, real, 0.0)
    p1 = tl.load(by_row + rows, real, 0.0) * tl.load(by_column + columns, real, 0.0)
    p2 = tl.load(by_row + 2 * rows, real, 0.0) * tl.load(by_column + 2 * columns, real, 0.0)
    theta = tl.load(params + b * size + at, real, 0.0)
    return (
        g, theta, m0, m1, m2, v, m0 * adam, m1 * adam, m2 * adam, adam,
        g * p0, g * p1, g * p2, m0 * p0, m1 * p1, m2 * p2,
    )  # fmt: skip


@triton.jit
def _moments(moments: Value, rows: Value, columns: Value) -> Values:
    b, size, at, real = _place(rows, columns)
    moments += 4 * b * size + at
    step = size.to(tl.int64)
    first, second = tl.load(moments, real, 0.0), tl.load(moments + step, real, 0.0)
    return first, second, tl.load(moments + 2 * step, real, 0.0), tl.load(moments + 3 * step, real, 0.0)


@_kernel
def update_kernel(
    params: Value, grad: Value, moments: Value, units: Value, by_row: Value, by_column: Value,
    old: Value, rates: Value, sums: Value, rows: Value, columns: Value,
) -> None:  # fmt: skip
    b, size, at, real = _place(rows, columns)
    g, (m0, m1, m2, v) = tl.load(grad + b * size + at, real, 0.0), _moments(old, rows, columns)
    rates += 4 * b
    new = (
        m0 + (g - m0) * tl.load(rates),
        m1 + (g - m1) * tl.load(rates + 1),
        m2 + (g - m2) * tl.load(rates + 2),
        v + (g * g - v) * tl.load(rates + 3),
    )
    for k in tl.static_range(4):
        tl.store(moments + (4 * b + k) * size + at, new[k], real)
    features = _features((params, grad, units, by_row, by_column), new, rows, columns)
    for k in tl.static_range(_FEATURES):
        tl.store(sums + tl.program_id(0).to(tl.int64) * _FEATURES + k, tl.sum(features[k] * features[k]))


@_kernel
def outputs_kernel(
    params: Value, grad: Value, moments: Value, units: Value, by_row: Value, by_column: Value,
    row_bias: Value, column_bias: Value, first: Value, second: Value, head: Value, out: Value,
    rows: Value, columns: Value, width: tl.constexpr, padded: tl.constexpr, outputs: tl.constexpr,
) -> None:  # fmt: skip
    b, size, at, real = _place(rows, columns)
    features = _features((params, grad, units, by_row, by_column), _moments(moments, rows, columns), rows, columns)
    upper = tl.arange(0, padded)[:, None]  # The second layer's units.
    second += (b * width + upper) * (width + 1)
    hidden = tl.load(second + width, upper < width, 0.0) + tl.zeros((padded, BLOCK), tl.float32)
    for unit in range(width):
        line = b * width + unit
        x = tl.load(row_bias + line * rows + at // columns, real, 0.0)
        x += tl.load(column_bias + line * columns + at % columns, real, 0.0)
        for k in tl.static_range(_FEATURES):
            x += tl.load(first + line * _FEATURES + k) * features[k]
        hidden += tl.load(second + unit, upper < width, 0.0) * tl.where(x < 0, 0.0, x)[None, :]
    hidden = tl.where(hidden < 0, 0.0, hidden)
    result = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(outputs):
        weights = head + (b * outputs + k) * (width + 1)
        total = tl.sum(tl.load(weights + upper, upper < width, 0.0) * hidden, 0) + tl.load(weights + width)
        result = total if k == 0 else result * tl.exp(total)
    tl.store(out + b * size + at, result, real)


def _blocks(grad: Tensor) -> int:
    return -(-grad[0].numel() // BLOCK.value)


def _launch(kernel: Any, tensors: Sources, *constants: int) -> None:
    grad = tensors[1]
    with torch.cuda.device_of(grad):
        kernel[(len(grad) * _blocks(grad),)](*(x.detach() for x in tensors), *grad.shape[1:], *constants, **OPTIONS)


def step(matrix: Matrix, network: Network, in_place: bool = False) -> Stepped:
    """As `features.step`."""
    lines, count, width = measure(matrix), len(matrix.grad), network.first.shape[1]
    params, grad, old, rates = (x.contiguous() for x in (*matrix[:3], matrix.rates[:, :4]))
    moments, sums = old if in_place else torch.empty_like(old), old.new_empty(count, _blocks(grad), OF_WEIGHTS)
    sources = params, grad, moments, lines.unit, lines.by_row, lines.by_column
    _launch(update_kernel, (*sources, old, rates, sums))
    squares = sums.sum(1) / grad[0].numel()
    scales = normaliser(torch.cat([squares, lines.by_row.square().mean(2), lines.by_column.square().mean(2)], 1))
    first, bias = network.first[:, :, :-1] * scales[:, None], network.first[:, :, -1:]
    first, from_row, from_column = first.split([OF_WEIGHTS, OF_LINES // 2, OF_LINES // 2], 2)
    biases = torch.baddbmm(bias, from_row, lines.by_row), torch.bmm(from_column, lines.by_column)
    layers = (x.contiguous() for x in (first, network.second, network.head * lines.moving))
    out = torch.empty_like(grad)
    _launch(
        outputs_kernel, (*sources, *biases, *layers, out), width, triton.next_power_of_2(width), network.head.shape[1]
    )
    return Stepped(out, moments, lines.new, squares, lines.recent)
