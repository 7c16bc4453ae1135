"""The LSTM stack on a CPU: one fused step, and a backward pass that replays a whole window.

Coordinates are independent, so they are taken a tile at a time, one to a vector lane, and a tile's gates never leave
the cache. They lie on a *tape* with a *page* for each step. A page has rows of lanes: for each layer its operands
(input, previous output, 1), its four gates, its previous cell and tanh of its new cell, then the head's operands and
outputs. Going backward, cotangents take the place of the gates and outputs.
"""

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.lstm_plain import StackShape
from metaopt.kernels.sharing import next_job, tallies
from metaopt.kernels.simd import (
    FLUSHING,
    HALF,
    LANES,
    Array,
    compiled,
    float_mode,
    floats_at,
    inlined,
    load,
    load_at,
    load_some,
    parallel,
    prefetch,
    sigmoid,
    splat,
    store,
    store_some,
    tanh,
)
from metaopt.kernels.simd_blocks import SUM_COLUMNS, SUM_ROWS, SUMS, add_lane_sums, times_rows

FEWEST_TILES = 32  # A smaller sample would often hold none, and saves no time worth having.
PAGES = 20  # The weights' gradient is summed over this many at once. More would not stay in the cache.
_PARTS_A_THREAD = 16
Sizes = tuple[int, int, int, int]  # A StackShape as a plain tuple, which numba dispatches on far faster.
Span = tuple[int, int]  # A tile's first column, and how many of its lanes are in use.
Soon = tuple[
    Array, Array, Array, int
]  # A state whose next tile is due, two whose present tile is, and its column or -1.


@inlined
def _layer(sizes: Sizes, layer: int) -> tuple[int, int, int, int]:
    """Where a layer's weights begin, their rows and columns, and where its operands begin on a page.

    The head counts as the layer after the last.
    """
    inputs, width, layers, outputs = sizes
    if layer == 0:
        return 0, 4 * width, inputs + width + 1, 0
    start, x = 4 * width * (inputs - width + layer * (2 * width + 1)), inputs - width + layer * (8 * width + 1)
    return (start, outputs, width + 1, x) if layer == layers else (start, 4 * width, 2 * width + 1, x)


@inlined
def _gates(sizes: Sizes, layer: int) -> int:
    _, _, columns, x = _layer(sizes, layer)
    return x + columns


@inlined
def _page_rows(sizes: Sizes) -> int:
    return _gates(sizes, sizes[2]) + sizes[3]


@simd.allocating
def _tape(sizes: Sizes, pages: int) -> Array:
    """Blocks of sums may run past the last page, so rows follow it. Those sums are never used."""
    tape = simd.unset((pages * _page_rows(sizes) + SUM_ROWS + SUM_COLUMNS, LANES))
    for page in range(pages):
        for layer in range(sizes[2] + 1):
            store(tape, page * _page_rows(sizes) + _gates(sizes, layer) - 1, splat(1))
    return tape


@compiled
def _copy(matrix: Array, first_row: int, rows: int, span: Span, tape: Array, top: int, out: bool) -> None:
    """Copies a tile's columns of a matrix to the tape, or `out` of it. Spare lanes get zeros, and so no gradient."""
    first, count = span
    for row in range(rows):
        at = (first_row + row) * matrix.shape[1] + first
        if out:
            store_some(matrix, at, count, load(tape, top + row))
        else:
            store(tape, top + row, load_at(matrix, at) if count >= LANES else load_some(matrix, at, count))


@compiled
def _copy_state(state: Array, sizes: Sizes, span: Span, tape: Array, page: int, out: bool) -> None:
    width = sizes[1]
    for part in range(2 * sizes[2]):
        top = page + _gates(sizes, part // 2) + (4 * width if part % 2 else -width - 1)
        _copy(state, part * width, width, span, tape, top, out)


@compiled
def _forward(weights: Array, sizes: Sizes, tape: Array, page: int, after: int, soon: Soon) -> None:
    """Takes a step, and puts the new state on the page `after`, which may be the same.

    Each loop has one nonlinearity, since the constants of two would not fit in 16 registers. A state has more rows than
    a CPU's own prefetcher can follow, so those needed `soon` are fetched here.
    """
    _, width, layers, _ = sizes
    old, new, other, column = soon
    for layer in range(layers):
        start, rows, columns, x = _layer(sizes, layer)
        gates = page + x + columns
        times_rows((weights, start, columns, 1), rows, columns, tape, page + x, tape, gates)
        for row in range(2 * width):
            store(tape, gates + row, sigmoid(load(tape, gates + row)))
            if column >= 0:
                line = (2 * layer * width + row) * old.shape[1] + column
                for end in HALF - 1, LANES - 1:
                    prefetch(old, line + end + LANES)
                    prefetch(new, line + end)
                    prefetch(other, line + end)
        for at in range(gates + 3 * width, gates + 4 * width):
            store(tape, at, sigmoid(load(tape, at)))
        for at in range(gates, gates + width):
            i, f, g = load(tape, at), load(tape, at + width), tanh(load(tape, at + 2 * width))
            store(tape, at + 2 * width, g)
            store(tape, at + 4 * width + after - page, f * load(tape, at + 4 * width) + i * g)
        for at in range(gates, gates + width):
            squashed = tanh(load(tape, at + 4 * width + after - page))
            h = load(tape, at + 3 * width) * squashed
            store(tape, at - width - 1 + after - page, h)
            store(tape, at + 5 * width, squashed)
            store(tape, at + 6 * width, h)  # The next layer's input.


@compiled
def _backward(weights: Array, sizes: Sizes, tape: Array, page: int, d_page: Array, to_inputs: bool) -> None:
    """Takes the cotangents of all operands and cells, which fill `d_page`, one step back."""
    inputs, width, layers, _ = sizes
    for layer in range(layers, -1, -1):
        start, rows, columns, x = _layer(sizes, layer)
        for row in range(x + columns, x + columns + (width if layer < layers else 0)):
            at = page + row
            i, f = load(tape, at), load(tape, at + width)
            g, o = load(tape, at + 2 * width), load(tape, at + 3 * width)
            squashed = load(tape, at + 5 * width)
            through_o = (load(d_page, row - width - 1) + load(d_page, row + 6 * width)) * o
            d_cell = load(d_page, row + 4 * width) + through_o * (1 - squashed * squashed)
            through_i, through_f = d_cell * i, d_cell * f
            store(tape, at, through_i * g * (1 - i))
            store(tape, at + width, through_f * load(tape, at + 4 * width) * (1 - f))
            store(tape, at + 2 * width, through_i * (1 - g * g))
            store(tape, at + 3 * width, through_o * squashed * (1 - o))
            store(d_page, row + 4 * width, through_f)
        skipped = 0 if layer or to_inputs else inputs
        transpose = weights, start + skipped, 1, columns
        times_rows(transpose, columns - 1 - skipped, rows, tape, page + x + columns, d_page, x + skipped)


@compiled
def _add_gradient(sizes: Sizes, tape: Array, pages: int, sums: Array) -> None:
    """Adds the gates' cotangents times the operands, over the first pages, to one block of sums after another."""
    size = _page_rows(sizes) * LANES
    for page in range(0, pages, PAGES):
        at = 0
        for layer in range(sizes[2] + 1):
            _, rows, columns, x = _layer(sizes, layer)
            for column in range(x, x + columns, SUM_COLUMNS):  # The larger side of a block stays in the nearest cache.
                for row in range(x + columns, x + columns + rows, SUM_ROWS):
                    d_gates = tape, page * size + row * LANES, LANES, size
                    operands = tape, page * size + column * LANES, LANES, size
                    add_lane_sums(d_gates, operands, min(PAGES, pages - page), HALF, sums, at)
                    at += SUMS


@compiled
def _unpack(sizes: Sizes, sums: Array, d_weights: Array) -> None:
    at = 0
    for layer in range(sizes[2] + 1):
        start, rows, columns, _ = _layer(sizes, layer)
        for left in range(0, columns, SUM_COLUMNS):
            for top in range(0, rows, SUM_ROWS):
                for i in range(min(SUM_ROWS, rows - top)):
                    count = min(SUM_COLUMNS, columns - left)
                    block_row = load_some(sums, at + i * SUM_COLUMNS, count)
                    store_some(d_weights, start + (top + i) * columns + left, count, block_row)
                at += SUMS


@simd.allocating
def _step_tiles(
    weights: Array, sizes: Sizes, inputs: Array, old: Array, out: Array, new: Array, taken: Array, thread: int
) -> None:
    """Each row of `weights` has an equal group of consecutive columns."""
    columns, tape = old.shape[1] // len(weights), _tape(sizes, np.intp(1))
    tiles_each, (start, rows, depth, x) = (columns + LANES - 1) // LANES, _layer(sizes, sizes[2])
    tiles, zero, inward, outward = len(weights) * tiles_each, np.intp(0), np.bool_(False), np.bool_(True)
    mode, tile = float_mode(FLUSHING), next_job(taken, thread, tiles)
    while tile >= 0:
        group, first = tile // tiles_each, tile % tiles_each * LANES
        span = group * columns + first, columns - first
        _copy(inputs, zero, sizes[0], span, tape, zero, inward)
        _copy_state(old, sizes, span, tape, zero, inward)
        _forward(weights[group], sizes, tape, zero, zero, (old, new, new, span[0]))
        times_rows((weights[group], start, depth, 1), rows, depth, tape, x, tape, x + depth)
        tile = next_job(taken, thread, tiles)  # It waits for all earlier stores, so it comes before the slow ones.
        _copy_state(new, sizes, span, tape, zero, outward)
        _copy(out, zero, rows, span, tape, x + depth, outward)
    float_mode(mode)


@simd.allocating
def _replay_tiles(weights: Array, sizes: Sizes, arrays: tuple[Array, ...], part: int) -> None:
    """A part of the tiles has its own row of `d_weights`, so the sum is the same whichever thread takes it."""
    addresses, hidden, d_last, tiles, gains, d_weights, d_inputs, d_hidden = arrays
    inputs, width, layers, outputs = sizes
    steps, size, count, head = len(addresses), _page_rows(sizes), hidden.shape[1], _gates(sizes, layers)
    first, end = part * len(tiles) // len(d_weights), (part + 1) * len(tiles) // len(d_weights)
    together = max(1, min(PAGES // steps, end - first))  # Short windows share the tape.
    tape, d_page = _tape(sizes, together * steps + 1), _tape(sizes, np.intp(1))
    blocks = (layers + 1) * (max(4 * width, outputs) // SUM_ROWS + 1) * ((inputs + 2 * width) // SUM_COLUMNS + 1)
    sums, zero, inward, outward = simd.aligned((blocks, SUMS)), np.intp(0), np.bool_(False), np.bool_(True)
    mode = float_mode(FLUSHING)
    for index in range(first, end):
        span = tiles[index] * LANES, count - tiles[index] * LANES
        pages = ((index - first) % together + 1) * steps
        top = (pages - steps) * size
        _copy_state(hidden, sizes, span, tape, top, inward)
        for t in range(steps):
            page = top + t * size
            _copy(carray(floats_at(addresses[t, 0]), (inputs, count)), zero, inputs, span, tape, page, inward)
            _copy(carray(floats_at(addresses[t, 1]), (outputs, count)), zero, outputs, span, tape, page + head, inward)
            soon = hidden, d_last, d_hidden, span[0] if t == steps - 1 and len(d_last) else np.intp(-1)
            _forward(weights, sizes, tape, page, page + size, soon)
            for row in range(page + head, page + size):
                store(tape, row, gains[index] * load(tape, row))
        _copy_state(d_last, sizes, span if len(d_last) else (zero, zero), d_page, zero, inward)
        for t in range(steps - 1, -1, -1):
            _backward(weights, sizes, tape, top + t * size, d_page, t == 0)
        if len(d_hidden):
            _copy(d_inputs, zero, inputs, span, d_page, zero, outward)
            _copy_state(d_hidden, sizes, span, d_page, zero, outward)
        if pages == together * steps or index == end - 1:
            _add_gradient(sizes, tape, pages, sums)
    float_mode(mode)
    _unpack(sizes, sums, d_weights[part])


@parallel
def _step(weights: Array, sizes: Sizes, inputs: Array, old: Array, out: Array, new: Array, taken: Array) -> None:
    n_inputs, width, layers, outputs = sizes
    for thread in prange(len(taken)):
        _step_tiles(weights, (n_inputs, width, layers, outputs), inputs, old, out, new, taken, np.intp(thread))


@parallel
def _replay(weights: Array, sizes: Sizes, addresses: Array, hidden: Array, d_last: Array, tiles: Array, gains: Array,
            d_weights: Array, d_inputs: Array, d_hidden: Array, taken: Array) -> None:  # fmt: skip
    n_inputs, width, layers, outputs = sizes
    for thread in prange(len(taken)):
        arrays = addresses, hidden, d_last, tiles, gains, d_weights, d_inputs, d_hidden
        part = next_job(taken, np.intp(thread), len(d_weights))
        while part >= 0:
            _replay_tiles(weights, (n_inputs, width, layers, outputs), arrays, part)
            part = next_job(taken, np.intp(thread), len(d_weights))


def _columns(hidden: Tensor) -> Array:
    """[rows, P, S] as [S, rows·P]. States made here are stored that way, so this copies nothing."""
    return np.ascontiguousarray(hidden.numpy(force=True).reshape(-1, hidden.shape[2]).T)


def _from_columns(columns: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(columns.T.reshape(like.shape))


def step(
    weights: Tensor, shape: StackShape, inputs: Tensor, hidden: Tensor, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """As `lstm_plain.step`. With `overwrite`, the new state may take the place of the old."""
    old = _columns(hidden)
    new = old if overwrite or old.flags.owndata else np.empty_like(old)
    out = np.empty((shape.outputs, old.shape[1]), np.float32)
    flat_inputs = np.ascontiguousarray(inputs.numpy(force=True)).reshape(shape.inputs, -1)
    groups = np.ascontiguousarray(weights.numpy(force=True)).reshape(-1, weights.shape[-1])
    _step(groups, tuple(shape), flat_inputs, old, out, new, tallies())
    return torch.from_numpy(out.reshape(-1, *inputs.shape[1:])), _from_columns(new, hidden)


def _sample_tiles(d_outputs: list[Tensor], share: float) -> tuple[Array, Array]:
    """Draws tiles by the size of their cotangents. Dividing each by its odds keeps the sum unbiased."""
    tiles = -(-d_outputs[0].shape[1:].numel() // LANES)
    wanted = max(share * tiles, FEWEST_TILES)
    if wanted >= tiles:
        return np.arange(tiles), np.ones(tiles, np.float32)
    squares = torch.zeros_like(d_outputs[0])
    for x in d_outputs:
        squares.addcmul_(x, x)
    squares = squares.sum(0).flatten()
    sizes = torch.nn.functional.pad(squares, (0, -len(squares) % LANES)).view(tiles, LANES).sum(1).sqrt()
    odds = (sizes * (wanted / sizes.sum())).nan_to_num(1).clamp(max=1)
    chosen = (torch.rand(tiles) < odds).nonzero()[:, 0]
    return chosen.numpy(), (1 / odds[chosen]).numpy()


def replay(
    weights: Tensor,
    shape: StackShape,
    inputs: list[Tensor],
    hidden: Tensor,
    d_outputs: list[Tensor],
    d_hidden: Tensor | None,
    share: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The weights' cotangent and, if `d_hidden` is given, those of the first step's inputs and the starting state.

    `inputs` and `d_outputs` have a tensor [features, …] for each step. They are read where they lie, since a stacked
    copy would be as large as the state. A `share` below 1 estimates the weights' cotangent from some tiles.
    """
    (tiles, gains), taken = _sample_tiles(d_outputs, share), tallies()
    parts = len(taken) * max(1, min(_PARTS_A_THREAD, len(tiles) * len(inputs) // (2 * PAGES * len(taken))))
    d_weights, d_inputs = torch.empty(parts, len(weights)), torch.zeros(inputs[0].shape)
    d_last = np.empty((0, 0), np.float32) if d_hidden is None else _columns(d_hidden)
    d_state = np.empty_like(d_last)
    steps = [(x.contiguous(), d.contiguous()) for x, d in zip(inputs, d_outputs, strict=True)]
    addresses = np.array([(x.data_ptr(), d.data_ptr()) for x, d in steps], np.intp)
    results = d_weights.numpy(), d_inputs.flatten(1).numpy(), d_state, taken
    _replay(weights.numpy(force=True), tuple(shape), addresses, _columns(hidden), d_last, tiles, gains, *results)
    return d_weights.sum(0), d_inputs, None if d_hidden is None else _from_columns(d_state, hidden)
