"""The LSTM stack on a CPU: one fused step, and a backward pass that replays a whole window.

Coordinates are independent, so they are taken a tile at a time, one to a vector lane. A tile's gates never leave the
cache. For each step and layer a *frame* holds rows of lanes: the layer's operands (input, previous output, 1), then
its four gates, its previous cell, and tanh of its new cell.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.lstm_plain import StackShape
from metaopt.kernels.simd import (
    HALF,
    LANES,
    Array,
    Vector,
    compiled,
    inlined,
    load,
    load_at,
    load_half_at,
    multiply_add,
    parallel,
    prefetch,
    sigmoid,
    splat,
    store,
    store_at,
    tanh,
)

FEWEST_TILES = 32  # A smaller sample would often hold none, and saves no time worth having.
Sizes = tuple[int, int, int, int]  # A StackShape as a plain tuple, which numba dispatches on far faster.
Span = tuple[int, int]  # A tile's first column, and the end of the columns that it may take.


@inlined
def _layer(sizes: Sizes, layer: int) -> tuple[int, int]:
    """Where a layer's weights begin, and how many inputs it has. The head counts as the layer after the last."""
    inputs, width, _, _ = sizes
    if layer == 0:
        return 0, inputs
    return 4 * width * (inputs + width + 1 + (layer - 1) * (2 * width + 1)), width


@inlined
def _operand_rows(sizes: Sizes) -> int:
    return max(sizes[0], sizes[1]) + sizes[1] + 4  # Blocks of three or four rows may run past the last operand.


@inlined
def _four_dots(weights: Array, start: int, across: int, along: int, rows: Array, count: int) -> tuple[Vector, ...]:
    """Σ_k weights[start + i·across + k·along] · rows[k], for i = 0 … 3."""
    sums = splat(0), splat(0), splat(0), splat(0)
    for k in range(count):
        at = np.uint64(start + k * along)  # Unsigned, to spare numba's check for negative indices.
        gap = np.uint64(across)
        factors = weights[at], weights[at + gap], weights[at + gap + gap], weights[at + gap + gap + gap]
        sums = multiply_add(sums, factors, load(rows, k))
    return sums


@compiled
def _copy(source: Array, target: Array, count: int) -> None:
    for row in range(count):
        store(target, row, load(source, row))


@compiled
def _gather(matrix: Array, span: Span, tile: Array) -> None:
    """Reads a tile's columns. Lanes past their end get zeros, so they add nothing to any gradient."""
    (rows, columns), (first, end) = matrix.shape, span
    for row in range(rows):
        if first + LANES <= end:
            store(tile, row, load_at(matrix, row * columns + first))
        else:
            for lane in range(LANES):
                tile[row, lane] = matrix[row, first + lane] if first + lane < end else 0


@compiled
def _scatter(tile: Array, matrix: Array, span: Span) -> None:
    (rows, columns), (first, end) = matrix.shape, span
    for row in range(rows):
        if first + LANES <= end:
            store_at(matrix, row * columns + first, load(tile, row))
        else:
            for lane in range(end - first):
                matrix[row, first + lane] = tile[row, lane]


@inlined
def _fetch(upcoming: tuple[Array, Array, int], row: int) -> None:
    """Asks for a row of the next tile's old state, and of this tile's new one."""
    old, new, first = upcoming
    for end in HALF - 1, LANES - 1:
        prefetch(old, row * old.shape[1] + first + LANES + end)
        prefetch(new, row * old.shape[1] + first + end)


@compiled
def _forward(weights: Array, sizes: Sizes, state: Array, frames: Array, upcoming: tuple[Array, Array, int]) -> None:
    """Advances a tile's state in place. Its inputs are the first rows of the first frame.

    A state has more rows than a CPU's own prefetcher can follow, so they are fetched here, between the products.
    """
    _, width, layers, _ = sizes
    for layer in range(layers):
        start, inputs = _layer(sizes, layer)
        operands, gates = frames[layer], frames[layer, _operand_rows(sizes) :]
        h, c = state[2 * layer * width :], state[(2 * layer + 1) * width :]
        if layer:
            _copy(state[2 * (layer - 1) * width :], operands, width)
        _copy(h, operands[inputs:], width)
        store(operands, inputs + width, splat(1))
        columns = inputs + width + 1
        for row in range(0, 4 * width, 4):
            _fetch(upcoming, 2 * layer * width + row // 2)
            _fetch(upcoming, 2 * layer * width + row // 2 + 1)
            sums = _four_dots(weights, start + row * columns, columns, 1, operands, columns)
            for k in range(4):
                store(gates, row + k, sums[k])
        for j in range(width):
            i, f = sigmoid(load(gates, j)), sigmoid(load(gates, width + j))
            g, o = tanh(load(gates, 2 * width + j)), sigmoid(load(gates, 3 * width + j))
            store(gates, j, i)
            store(gates, width + j, f)
            store(gates, 2 * width + j, g)
            store(gates, 3 * width + j, o)
            store(gates, 4 * width + j, load(c, j))
            store(c, j, f * load(c, j) + i * g)
        for j in range(width):
            squashed = tanh(load(c, j))
            store(gates, 5 * width + j, squashed)
            store(h, j, load(gates, 3 * width + j) * squashed)


@compiled
def _head(weights: Array, sizes: Sizes, state: Array, out: Array) -> None:
    _, width, layers, outputs = sizes
    for output in range(outputs):
        start = _layer(sizes, layers)[0] + output * (width + 1)
        total = splat(weights[start + width])
        for j in range(width):
            total = total + weights[start + j] * load(state, 2 * (layers - 1) * width + j)
        store(out, output, total)


@inlined
def _accumulate(sums: Array, index: int, x: Vector) -> None:
    store(sums, index, load(sums, index) + x)


@compiled
def _head_backward(weights: Array, sizes: Sizes, frames: Array, d_out: Array, d_state: Array, d_head: Array) -> None:
    _, width, layers, outputs = sizes
    gates = frames[layers - 1, _operand_rows(sizes) :]
    for output in range(outputs):
        at, d = output * (width + 1), load(d_out, output)
        _accumulate(d_head, at + width, d)
        for j in range(width):
            _accumulate(d_head, at + j, d * load(gates, 3 * width + j) * load(gates, 5 * width + j))
            _accumulate(d_state, 2 * (layers - 1) * width + j, weights[_layer(sizes, layers)[0] + at + j] * d)


@compiled
def _backward(weights: Array, sizes: Sizes, frames: Array, d_state: Array, d_operands: Array, to_inputs: bool) -> None:
    """Carries the state's cotangent one step back, and overwrites the gates with theirs."""
    _, width, layers, _ = sizes
    for layer in range(layers - 1, -1, -1):
        start, inputs = _layer(sizes, layer)
        gates = frames[layer, _operand_rows(sizes) :]
        d_h, d_c = d_state[2 * layer * width :], d_state[(2 * layer + 1) * width :]
        for j in range(width):
            i, f = load(gates, j), load(gates, width + j)
            g, o = load(gates, 2 * width + j), load(gates, 3 * width + j)
            squashed, d_output = load(gates, 5 * width + j), load(d_h, j)
            d_cell = load(d_c, j) + d_output * o * (1 - squashed * squashed)
            store(gates, j, d_cell * g * i * (1 - i))
            store(gates, width + j, d_cell * load(gates, 4 * width + j) * f * (1 - f))
            store(gates, 2 * width + j, d_cell * i * (1 - g * g))
            store(gates, 3 * width + j, d_output * squashed * o * (1 - o))
            store(d_c, j, d_cell * f)
        for column in range(0 if layer or to_inputs else inputs, inputs + width, 4):
            sums = _four_dots(weights, start + column, 1, inputs + width + 1, gates, 4 * width)
            for k in range(4):
                store(d_operands, column + k, sums[k])
        _copy(d_operands[inputs:], d_h, width)
        for j in range(width if layer else 0):
            _accumulate(d_state, 2 * (layer - 1) * width + j, load(d_operands, j))


@inlined
def _four_halves(array: Array, at: int, gap: int) -> tuple[Vector, ...]:
    first, second = load_half_at(array, at), load_half_at(array, at + gap)
    return first, second, load_half_at(array, at + 2 * gap), load_half_at(array, at + 3 * gap)


@compiled
def _weight_gradient(sizes: Sizes, tape: Array, d_layers: Array) -> None:
    """Adds gate cotangents times operands over all steps, in blocks of 4 x 3 sums that stay in registers."""
    _, width, layers, _ = sizes
    steps, _, frame_rows, _ = tape.shape
    for layer in range(layers):
        sums = d_layers[layer]
        gap = sums.shape[1] * HALF
        for row in range(0, 4 * width, 4):
            for column in range(0, _layer(sizes, layer)[1] + width + 1, 3):
                at = row * gap + column * HALF
                a, b = _four_halves(sums, at, gap), _four_halves(sums, at + HALF, gap)
                c = _four_halves(sums, at + 2 * HALF, gap)
                for step in range(steps):
                    for half in range(2):
                        frame = (step * layers + layer) * frame_rows * LANES + half * HALF
                        d_gates = _four_halves(tape, frame + (_operand_rows(sizes) + row) * LANES, LANES)
                        a = multiply_add(a, d_gates, load_half_at(tape, frame + column * LANES))
                        b = multiply_add(b, d_gates, load_half_at(tape, frame + (column + 1) * LANES))
                        c = multiply_add(c, d_gates, load_half_at(tape, frame + (column + 2) * LANES))
                for k in range(4):
                    store_at(sums, at + k * gap, a[k])
                    store_at(sums, at + k * gap + HALF, b[k])
                    store_at(sums, at + k * gap + 2 * HALF, c[k])


@compiled
def _sum_lanes(sizes: Sizes, d_layers: Array, d_head: Array, d_weights: Array) -> None:
    _, width, layers, _ = sizes
    for layer in range(layers):
        start, inputs = _layer(sizes, layer)
        for row in range(4 * width):
            for column in range(inputs + width + 1):
                d_weights[start + row * (inputs + width + 1) + column] = d_layers[layer, row, column].sum()
    for index in range(len(d_head)):
        d_weights[_layer(sizes, layers)[0] + index] = d_head[index].sum()


@compiled
def _replay_tile(
    weights: Array, sizes: Sizes, first: int, arrays: tuple[Array, ...], scratch: tuple[Array, ...], gain: float
) -> None:
    inputs, hidden, d_outputs, d_inputs, d_hidden = arrays
    tape, state, d_out, d_operands, d_layers, d_head = scratch
    span = first, hidden.shape[1]
    _gather(hidden, span, state)
    for step in range(len(tape)):
        _gather(inputs[step], span, tape[step, 0])
        _forward(weights, sizes, state, tape[step], (hidden, hidden, first))
    for row in range(len(state)):
        store(state, row, splat(0))
    _gather(d_hidden, span, state)
    for step in range(len(tape) - 1, -1, -1):
        _gather(d_outputs[step], span, d_out)
        for output in range(len(d_out)):
            store(d_out, output, gain * load(d_out, output))
        _head_backward(weights, sizes, tape[step], d_out, state, d_head)
        _backward(weights, sizes, tape[step], state, d_operands, step == 0)
    _weight_gradient(sizes, tape, d_layers)
    _scatter(d_operands, d_inputs, span)
    _scatter(state, d_hidden, span)


@parallel
def _step(weights: Array, sizes: Sizes, inputs: Array, hidden: Array, out: Array, new: Array, threads: int) -> None:
    """Each row of `weights` has an equal group of consecutive columns."""
    n_inputs, width, layers, outputs = sizes
    columns = hidden.shape[1] // len(weights)
    tiles_each = (columns + LANES - 1) // LANES
    tiles = len(weights) * tiles_each
    for thread in prange(threads):
        shape = n_inputs, width, layers, outputs
        frames = simd.aligned((layers, _operand_rows(shape) + 6 * width, LANES))
        state, tile_out = simd.aligned((len(hidden), LANES)), simd.aligned((outputs, LANES))
        for tile in range(thread * tiles // threads, (thread + 1) * tiles // threads):
            group = tile // tiles_each
            span = group * columns + tile % tiles_each * LANES, (group + 1) * columns
            _gather(inputs, span, frames[0])
            _gather(hidden, span, state)
            _forward(weights[group], shape, state, frames, (hidden, new, span[0]))
            _head(weights[group], shape, state, tile_out)
            _scatter(state, new, span)
            _scatter(tile_out, out, span)


@parallel
def _replay(
    weights: Array,
    sizes: Sizes,
    inputs: Array,
    hidden: Array,
    d_outputs: Array,
    tiles: Array,
    gains: Array,
    d_weights: Array,
    d_inputs: Array,
    d_hidden: Array,
) -> None:
    n_inputs, width, layers, outputs = sizes
    threads = len(d_weights)
    for thread in prange(threads):
        shape = n_inputs, width, layers, outputs
        operands = _operand_rows(shape)
        d_layers = simd.aligned((layers, 4 * width, operands, HALF))
        d_head = simd.aligned((outputs * (width + 1), LANES))
        tape = simd.aligned((len(inputs), layers, operands + 6 * width, LANES))
        state, d_out = simd.aligned((len(hidden), LANES)), simd.aligned((outputs, LANES))
        scratch = tape, state, d_out, simd.aligned((operands, LANES)), d_layers, d_head
        arrays = inputs, hidden, d_outputs, d_inputs, d_hidden
        for index in range(thread * len(tiles) // threads, (thread + 1) * len(tiles) // threads):
            _replay_tile(weights, shape, tiles[index] * LANES, arrays, scratch, gains[index])
        _sum_lanes(shape, d_layers, d_head, d_weights[thread])


def _columns(hidden: Tensor) -> Array:
    """[rows, P, S] as [S, rows·P]. States made here are stored that way, so this copies nothing."""
    return np.ascontiguousarray(hidden.numpy(force=True).reshape(-1, hidden.shape[2]).T)


def _from_columns(columns: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(columns.T.reshape(like.shape))


def step(weights: Tensor, shape: StackShape, inputs: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    old = _columns(hidden)
    new, out = np.empty_like(old), np.empty((shape.outputs, old.shape[1]), np.float32)
    flat_inputs = np.ascontiguousarray(inputs.numpy(force=True)).reshape(shape.inputs, -1)
    groups = np.ascontiguousarray(weights.numpy(force=True)).reshape(-1, weights.shape[-1])
    _step(groups, tuple(shape), flat_inputs, old, out, new, simd.threads())
    return torch.from_numpy(out.reshape(-1, *inputs.shape[1:])), _from_columns(new, hidden)


def _sample_tiles(d_outputs: Tensor, share: float) -> tuple[Array, Array]:
    """Draws tiles by the size of their cotangents. Dividing each by its odds keeps the sum unbiased."""
    tiles = -(-d_outputs.shape[-1] // LANES)
    wanted = max(share * tiles, FEWEST_TILES)
    if wanted >= tiles:
        return np.arange(tiles), np.ones(tiles, np.float32)
    squares = d_outputs.square().sum((0, 1))
    sizes = torch.nn.functional.pad(squares, (0, -len(squares) % LANES)).view(tiles, LANES).sum(1).sqrt()
    odds = (sizes * (wanted / sizes.sum())).nan_to_num(1).clamp(max=1)
    chosen = (torch.rand(tiles) < odds).nonzero()[:, 0]
    return chosen.numpy(), (1 / odds[chosen]).numpy()


def replay(
    weights: Tensor,
    shape: StackShape,
    inputs: Tensor,
    hidden: Tensor,
    d_outputs: Tensor,
    d_hidden: Tensor | None,
    share: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The cotangents of the weights, the first step's inputs and, if `d_hidden` is given, the starting state.

    `inputs` and `d_outputs` are [steps, features, rows·P]. A `share` below 1 estimates the first from some tiles.
    """
    d_weights, d_inputs = torch.empty(simd.threads(), len(weights)), torch.zeros(inputs.shape[1:])
    d_state = np.empty((0, 0), np.float32) if d_hidden is None else _columns(d_hidden).copy()
    tiles, gains = _sample_tiles(d_outputs, share)
    recorded = inputs.numpy(), _columns(hidden), d_outputs.numpy()
    _replay(
        weights.numpy(force=True), tuple(shape), *recorded, tiles, gains, d_weights.numpy(), d_inputs.numpy(), d_state
    )
    return d_weights.sum(0), d_inputs, None if d_hidden is None else _from_columns(d_state, hidden)
