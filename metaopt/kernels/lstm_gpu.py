"""The LSTM stack on a GPU: one fused step, and a backward pass that replays a whole window in one launch.

Each program takes coordinates a tile of LANES at a time, and works on a *tape* of its own. The tape has a *page* for
each step, and a page has rows of lanes: for each layer its operands (input, previous output, 1), its gates before
squashing and its previous cell, then the head's operands and outputs. One more page receives the final state.

All the work is done in small passes over the tape, so no register spills and one build serves every shape.
Threads read what others wrote, so each pass ends with a barrier.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value  # A number, a pointer, or a block of either.
from triton.language import tuple as Values

from metaopt.kernels.lstm_plain import StackShape

LANES = tl.constexpr(32)
# Left to itself, the assembler spills to stay at 168 registers.
OPTIONS = {"num_warps": 4, "num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}
MAX_PROGRAMS = 512  # Enough to fill an H100. It is fixed, so that every card adds in the same order.
MAX_TAPE_BYTES = 2**29


_kernel = triton.jit(do_not_specialize=["n_inputs", "width", "layers", "n_outputs", "count", "steps", "page"])


@triton.jit
def _layer(sizes: Values, layer: Value) -> Values:
    """Where a layer's weights begin, and its matrix's shape. The head counts as the layer after the last."""
    n_inputs, width, layers, n_outputs = sizes
    start = tl.where(layer == 0, 0, 4 * width * (n_inputs - width + layer * (2 * width + 1)))
    columns = tl.where(layer == 0, n_inputs, width) + tl.where(layer == layers, 0, width) + 1
    return start, tl.where(layer == layers, n_outputs, 4 * width), columns


@triton.jit
def _places(sizes: Values, layer: Value) -> Values:
    """Where a layer's input, previous output, gates and previous cell begin on a page."""
    n_inputs, width, _, _ = sizes
    x = tl.where(layer == 0, 0, n_inputs - width + layer * (7 * width + 1))
    gates = x + _layer(sizes, layer)[2]
    return x * LANES, (gates - 1 - width) * LANES, gates * LANES, (gates + 4 * width) * LANES


@triton.jit
def _product(out: Values, a: Values, b: Values, rows: Value, columns: Value, depth: Value, add: tl.constexpr) -> None:
    """Sets out[i, j] to Σ_k a[i, k] b[j, k], or adds that.

    `out` is a pointer and the stride of i. A factor is a pointer and its strides for i or j, for k, and for LANES of k.
    """
    k = tl.arange(0, LANES)
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            i, j = top + tl.arange(0, LANES)[:, None], left + tl.arange(0, LANES)[None, :]
            total = tl.zeros((LANES, LANES), tl.float32)
            a_start, b_start = a[0], b[0]
            for remaining in tl.range(depth, 0, -LANES, num_stages=1):
                x = tl.load(a_start + (i * a[1] + k[None, :] * a[2]), (i < rows) & (k[None, :] < remaining), 0.0)
                y = tl.load(b_start + (j * b[1] + k[:, None] * b[2]), (j < columns) & (k[:, None] < remaining), 0.0)
                total = tl.dot(x, y, total, input_precision="tf32x3")  # Three products recover what TF32 drops.
                a_start, b_start = a_start + a[3], b_start + b[3]
            at, real = out[0] + (i * out[1] + j), (i < rows) & (j < columns)
            if add:
                total += tl.load(at, real, 0.0)
            tl.store(at, total, real)
    tl.debug_barrier()


@triton.jit
def _copy(matrix: Value, first_row: Value, rows: Value, tile: Values, tape: Value, out: tl.constexpr) -> None:
    """Copies a tile's columns of a matrix to the tape, or `out` of it. Spare lanes get zeros, and so no gradient."""
    first, count = tile
    lane = tl.arange(0, LANES)[None, :]
    for top in range(0, rows, LANES):
        row = top + tl.arange(0, LANES)[:, None]
        in_matrix, on_tape = matrix + (first_row + row).to(tl.int64) * count + first + lane, tape + row * LANES + lane
        real = (row < rows) & (lane < count - first)
        if out:
            tl.store(in_matrix, tl.load(on_tape, row < rows), real)
        else:
            tl.store(on_tape, tl.load(in_matrix, real, 0.0), row < rows)
    tl.debug_barrier()


@triton.jit
def _copy_state(state: Value, sizes: Values, tile: Values, page: Value, out: tl.constexpr) -> None:
    _, width, layers, _ = sizes
    for part in range(2 * layers):
        _, h, _, c = _places(sizes, part // 2)
        _copy(state, part * width, width, tile, page + tl.where(part % 2 == 0, h, c), out)


@triton.jit
def _tanh(x: Value) -> Value:
    s = x * x  # Near zero the closed form cancels, and the series is exact.
    return tl.where(s < 0.01, x + x * s * (s * (2 / 15) - 1 / 3), 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _gates(at: Value, size: Value, real: Value) -> Values:
    i, f = tl.sigmoid(tl.load(at, real, 0.0)), tl.sigmoid(tl.load(at + size, real, 0.0))
    return i, f, _tanh(tl.load(at + 2 * size, real, 0.0)), tl.sigmoid(tl.load(at + 3 * size, real, 0.0))


@triton.jit
def _affine(weights: Value, sizes: Values, layer: Value, page: Value) -> None:
    """Computes a layer's gates, or the head's outputs, from its operands."""
    start, rows, columns = _layer(sizes, layer)
    x, _, gates, _ = _places(sizes, layer)
    tl.store(page + gates - LANES + tl.arange(0, LANES), 1.0)
    tl.debug_barrier()
    matrix, operands = (weights + start, columns, 1, LANES), (page + x, 1, LANES, LANES * LANES)
    _product((page + gates, LANES), matrix, operands, rows, LANES, columns, add=False)


@triton.jit
def _forward(weights: Value, sizes: Values, page: Value, next_page: Value) -> None:
    _, width, layers, _ = sizes
    size = width * LANES
    for layer in range(layers):
        _affine(weights, sizes, layer, page)
        _, h, gates, c = _places(sizes, layer)
        for top in range(0, size, LANES * LANES):
            at = top + tl.arange(0, LANES * LANES)
            real = at < size
            i, f, g, o = _gates(page + gates + at, size, real)
            cell = f * tl.load(page + c + at, real, 0.0) + i * g
            output = o * _tanh(cell)
            tl.store(next_page + c + at, cell, real)
            tl.store(next_page + h + at, output, real)
            tl.store(page + c + size + at, output, real)  # The next layer's input follows the cell.
        tl.debug_barrier()


@triton.jit
def _cell_backward(sizes: Values, layer: Value, page: Value, d_page: Value) -> None:
    """Carries the cell's cotangent one step back, and overwrites the gates with theirs."""
    _, h, gates, c = _places(sizes, layer)
    size = sizes[1] * LANES
    for top in range(0, size, LANES * LANES):
        at = top + tl.arange(0, LANES * LANES)
        real = at < size
        i, f, g, o = _gates(page + gates + at, size, real)
        previous = tl.load(page + c + at, real, 0.0)
        squashed = _tanh(f * previous + i * g)
        d_output = tl.load(d_page + h + at, real, 0.0) + tl.load(d_page + c + size + at, real, 0.0)
        d_cell = tl.load(d_page + c + at, real, 0.0) + d_output * o * (1 - squashed * squashed)
        tl.store(page + gates + at, d_cell * g * i * (1 - i), real)
        tl.store(page + gates + size + at, d_cell * previous * f * (1 - f), real)
        tl.store(page + gates + 2 * size + at, d_cell * i * (1 - g * g), real)
        tl.store(page + gates + 3 * size + at, d_output * squashed * o * (1 - o), real)
        tl.store(d_page + c + at, d_cell * f, real)
    tl.debug_barrier()


@triton.jit
def _backward(weights: Value, sizes: Values, page: Value, d_page: Value) -> None:
    """Takes the cotangents of all operands and cells, which fill `d_page`, one step back."""
    layers = sizes[2]
    for layer in range(layers, -1, -1):
        if layer < layers:
            _cell_backward(sizes, layer, page, d_page)
        start, rows, columns = _layer(sizes, layer)
        x, _, gates, _ = _places(sizes, layer)
        transpose, d_gates = (weights + start, 1, columns, LANES * columns), (page + gates, 1, LANES, LANES * LANES)
        _product((d_page + x, LANES), transpose, d_gates, columns - 1, LANES, rows, add=False)


@_kernel
def step_kernel(
    weights: Value, inputs: Value, hidden: Value, outputs: Value, new: Value, tapes: Value,
    n_inputs: Value, width: Value, layers: Value, n_outputs: Value, count: Value, page: Value,
) -> None:  # fmt: skip
    sizes, program, page_size = (n_inputs, width, layers, n_outputs), tl.program_id(0).to(tl.int64), page * LANES
    tape = tapes + program * 2 * page_size
    for first in range(program * LANES, count, tl.num_programs(0) * LANES):
        tile = first, count
        _copy(inputs, 0, n_inputs, tile, tape, out=False)
        _copy_state(hidden, sizes, tile, tape, out=False)
        _forward(weights, sizes, tape, tape + page_size)
        _affine(weights, sizes, layers, tape)
        _copy(outputs, 0, n_outputs, tile, tape + _places(sizes, layers)[2], out=True)
        _copy_state(new, sizes, tile, tape + page_size, out=True)


@_kernel
def replay_kernel(
    weights: Value, inputs: Value, hidden: Value, d_outputs: Value,
    d_weights: Value, d_inputs: Value, d_hidden: Value, tapes: Value,
    n_inputs: Value, width: Value, layers: Value, n_outputs: Value, count: Value, page: Value, steps: Value,
) -> None:  # fmt: skip
    sizes, program, page_size = (n_inputs, width, layers, n_outputs), tl.program_id(0).to(tl.int64), page * LANES
    tape = tapes + program * (steps + 1) * page_size
    d_page, head = tape + steps * page_size, _places(sizes, layers)[2]
    d_weights += program * (_layer(sizes, layers)[0] + n_outputs * (width + 1))
    for first in range(program * LANES, count, tl.num_programs(0) * LANES):
        tile = first, count
        _copy_state(hidden, sizes, tile, tape, out=False)
        for t in range(steps):
            now = tape + t * page_size
            tl.store(now + head - LANES + tl.arange(0, LANES), 1.0)
            _copy(inputs, t * n_inputs, n_inputs, tile, now, out=False)
            _copy(d_outputs, t * n_outputs, n_outputs, tile, now + head, out=False)
            _forward(weights, sizes, now, now + page_size)
        _copy_state(d_hidden, sizes, tile, d_page, out=False)
        for t in range(steps - 1, -1, -1):
            _backward(weights, sizes, tape + t * page_size, d_page)
        _copy(d_inputs, 0, n_inputs, tile, d_page, out=True)
        _copy_state(d_hidden, sizes, tile, d_page, out=True)
        for layer in range(layers + 1):
            start, rows, columns = _layer(sizes, layer)
            x, _, gates, _ = _places(sizes, layer)
            d_gates, operands = (tape + gates, LANES, 1, page_size), (tape + x, LANES, 1, page_size)
            _product((d_weights + start, columns), d_gates, operands, rows, columns, steps * LANES, add=True)


def _tapes(shape: StackShape, inputs: Tensor, pages: int) -> Tensor:
    """[programs, pages, rows of a page, LANES]."""
    rows = shape.inputs + shape.layers * (7 * shape.width + 1) + 1 + shape.outputs
    fitting = max(1, MAX_TAPE_BYTES // (4 * pages * rows * LANES.value))
    programs = min(-(-inputs.shape[-1] // LANES.value), MAX_PROGRAMS, fitting)
    return inputs.new_empty(programs, pages, rows, LANES.value)


def _launch(kernel: Any, shape: StackShape, tensors: list[Tensor], tapes: Tensor, *more: int) -> None:
    count = tensors[1].shape[-1]
    with torch.cuda.device_of(tapes):
        kernel[(len(tapes),)](
            *(x.detach().contiguous() for x in tensors), tapes, *shape, count, tapes.shape[2], *more, **OPTIONS
        )


def _columns(hidden: Tensor) -> Tensor:
    """[rows, P, S] as [S, rows·P]. States made here are stored that way, so making this contiguous copies nothing."""
    return hidden.flatten(0, 1).T


def step(
    weights: Tensor, shape: StackShape, inputs: Tensor, hidden: Tensor, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    flat, old = inputs.flatten(1), _columns(hidden).detach().contiguous()
    outputs, new = flat.new_empty(shape.outputs, *inputs.shape[1:]), old if overwrite else torch.empty_like(old)
    _launch(step_kernel, shape, [weights, flat, old, outputs, new], _tapes(shape, flat, pages=2))
    return outputs, new.T.view(hidden.shape)


def replay(
    weights: Tensor,
    shape: StackShape,
    step_inputs: list[Tensor],
    hidden: Tensor,
    d_step_outputs: list[Tensor],
    d_hidden: Tensor | None,
    share: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `lstm_cpu.replay`, but exact for any `share`: tiles run side by side, so leaving some out saves little."""
    inputs, d_outputs = torch.stack(step_inputs).flatten(2), torch.stack(d_step_outputs).flatten(2)
    tapes, old = _tapes(shape, inputs, pages=len(inputs) + 1), _columns(hidden)
    d_weights, d_inputs = inputs.new_zeros(len(tapes), len(weights)), inputs.new_empty(inputs.shape[1:])
    d_state = inputs.new_zeros(old.shape)
    if d_hidden is not None:
        d_state.copy_(_columns(d_hidden))
    _launch(replay_kernel, shape, [weights, inputs, old, d_outputs, d_weights, d_inputs, d_state], tapes, len(inputs))
    return d_weights.sum(0), d_inputs, None if d_hidden is None else d_state.T.view(hidden.shape)
