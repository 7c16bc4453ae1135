"""The LSTM stack on a CPU: one fused step, and a backward pass over a whole window.

Coordinates are independent, so threads take them a tile at a time. `lstm_tape` has a tile's arithmetic. Neither
function here is called while autograd records.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.lstm_plain import StackShape
from metaopt.kernels.lstm_tape import (
    PAGES,
    Sizes,
    add_gradient,
    backward,
    blank_sums,
    blank_tape,
    copy,
    copy_state,
    forward,
    gates_of,
    layer_of,
    page_rows,
    record_rows,
    unpack,
)
from metaopt.kernels.sharing import next_job, tallies
from metaopt.kernels.simd import FLUSHING, LANES, Array, float_mode, floats_at, inlined, load, parallel, store
from metaopt.kernels.simd_blocks import times_rows

FEWEST_TILES = 32  # A smaller sample would often hold none, and saves no time worth having.
_PARTS_A_THREAD = 16


@inlined
def _record_at(kept: int, tile: int, sizes: Sizes, tape: Array, page: int) -> Array:
    """A pointer to a tile's record: among those `kept` at that address, or else on its page."""
    start, row = (kept, tile * record_rows(sizes)) if kept else (np.intp(tape.ctypes.data), page + gates_of(sizes, 0))
    return floats_at(start + row * LANES * tape.itemsize)


@simd.allocating
def _step_tiles(weights: Array, sizes: Sizes, arrays: tuple[Array, ...], kept: int, thread: int) -> None:
    """Each row of `weights` has an equal group of consecutive columns."""
    inputs, old, out, new, taken = arrays
    columns, tape = old.shape[1] // len(weights), blank_tape(sizes, np.intp(1))
    tiles_each, (start, rows, depth, x) = (columns + LANES - 1) // LANES, layer_of(sizes, sizes[2])
    tiles, zero, inward, outward = len(weights) * tiles_each, np.intp(0), np.bool_(False), np.bool_(True)
    head, mode, tile = gates_of(sizes, sizes[2]), float_mode(FLUSHING), next_job(taken, thread, tiles)
    while tile >= 0:
        group, first = tile // tiles_each, tile % tiles_each * LANES
        span = group * columns + first, columns - first
        copy(inputs, zero, sizes[0], span, tape, zero, inward)
        copy_state(old, sizes, span, tape, zero, inward)
        record = _record_at(kept, tile, sizes, tape, zero)
        forward(weights[group], sizes, tape, zero, zero, record, ((old, new), span[0] + LANES))
        times_rows((weights[group], start, depth, 1), rows, depth, tape, x, tape, head)
        tile = next_job(taken, thread, tiles)  # It waits for all earlier stores, so it comes before the slow ones.
        copy_state(new, sizes, span, tape, zero, outward)
        copy(out, zero, rows, span, tape, head, outward)
    float_mode(mode)


@simd.pasted
def _rows_at(address: int, rows: int, count: int) -> Array:
    return carray(floats_at(address), (rows, count))


@simd.compiled
def _steps_that_count(addresses: Array, outputs: int, count: int, first: int) -> int:
    """Up to the last with a cotangent in this tile. The weights of a dead unit or a blank pixel have none."""
    for steps in range(len(addresses), 0, -1):
        d_outputs = floats_at(addresses[steps - 1, 1])
        for row in range(outputs):
            for column in range(first, min(first + LANES, count)):
                if d_outputs[row * count + column] != 0:
                    return steps
    return 0


@simd.allocating
def _replay_tiles(weights: Array, sizes: Sizes, arrays: tuple[Array, ...], part: int) -> None:
    """A part of the tiles has its own row of `d_weights`, so the sum is the same whichever thread takes it."""
    addresses, hidden, d_last, tiles, gains, d_weights, d_inputs, d_hidden = arrays
    inputs, _, layers, outputs = sizes
    size, count, head, room = page_rows(sizes), hidden.shape[1], gates_of(sizes, layers), max(PAGES, len(addresses))
    tape, d_page, sums = blank_tape(sizes, room + 1), blank_tape(sizes, np.intp(1)), blank_sums(sizes)
    zero, inward, outward = np.intp(0), np.bool_(False), np.bool_(True)
    pages, mode = zero, float_mode(FLUSHING)
    for index in range(part * len(tiles) // len(d_weights), (part + 1) * len(tiles) // len(d_weights)):
        first = tiles[index] * LANES
        span = first, count - first
        steps = len(addresses) if len(d_last) else _steps_that_count(addresses, outputs, count, first)
        if pages + steps > room:  # Short windows share the tape.
            add_gradient(sizes, tape, pages, sums)
            pages = zero
        copy_state(hidden, sizes, span, tape, pages * size, inward)
        for t in range(steps):
            page = (pages + t) * size
            copy(_rows_at(addresses[t, 0], inputs, count), zero, inputs, span, tape, page, inward)
            copy(_rows_at(addresses[t, 1], outputs, count), zero, outputs, span, tape, page + head, inward)
            if not addresses[t, 2]:
                record = _record_at(zero, zero, sizes, tape, page)
                forward(weights, sizes, tape, page, page + size, record, ((hidden, hidden), np.intp(-1)))
            for row in range(page + head, page + size):
                store(tape, row, gains[index] * load(tape, row))
        copy_state(d_last, sizes, span if len(d_last) else (zero, zero), d_page, zero, inward)
        for t in range(steps - 1, -1, -1):
            page = (pages + t) * size
            record = _record_at(addresses[t, 2], tiles[index], sizes, tape, page)
            due = _record_at(addresses[t - 1, 2], tiles[index] + (t == 0), sizes, tape, page)
            soon = (hidden, d_last, d_hidden), first + LANES if t == 0 and len(d_last) else -1
            backward(weights, sizes, tape, page, record, d_page, t == 0, due, soon)
        if len(d_hidden):
            copy(d_inputs, zero, inputs, span, d_page, zero, outward)
            copy_state(d_hidden, sizes, span, d_page, zero, outward)
        pages += steps
    add_gradient(sizes, tape, pages, sums)
    float_mode(mode)
    unpack(sizes, sums, d_weights[part])


@parallel
def _step(weights: Array, sizes: Sizes, inputs: Array, old: Array, out: Array, new: Array, kept: int,
          taken: Array) -> None:  # fmt: skip
    n_inputs, width, layers, outputs = sizes
    for thread in prange(len(taken)):
        arrays = inputs, old, out, new, taken
        _step_tiles(weights, (n_inputs, width, layers, outputs), arrays, kept, np.intp(thread))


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
    return np.ascontiguousarray(hidden.numpy().reshape(-1, hidden.shape[2]).T)


def _from_columns(columns: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(columns.T.reshape(like.shape))


def record_size(shape: StackShape, count: int) -> int:
    """The numbers in which a step of `count` coordinates can keep its gates and cells."""
    return -(-count // LANES) * LANES * record_rows.py_func(shape)


def blank_record(size: int) -> Tensor:
    return torch.from_numpy(simd.unset.py_func((size,)))  # Unlike torch, numpy asks for huge pages.


def step(
    weights: Tensor,
    shape: StackShape,
    inputs: Tensor,
    hidden: Tensor,
    overwrite: bool = False,
    record: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `lstm_plain.step`. With `overwrite`, the new state may take the place of the old.

    A `record` of `record_size` is filled in for `replay`.
    """
    old = _columns(hidden)
    new = old if overwrite or old.flags.owndata else np.empty_like(old)
    out = np.empty((shape.outputs, old.shape[1]), np.float32)
    flat_inputs = np.ascontiguousarray(inputs.numpy()).reshape(shape.inputs, -1)
    groups = np.ascontiguousarray(weights.numpy()).reshape(-1, weights.shape[-1])
    _step(groups, tuple(shape), flat_inputs, old, out, new, 0 if record is None else record.data_ptr(), tallies())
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
    records: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The weights' cotangent and, if `d_hidden` is given, those of the first step's inputs and the starting state.

    `inputs` and `d_outputs` have a tensor [features, …] for each step. They are read where they lie, since a stacked
    copy would be as large as the state. A `share` below 1 estimates the weights' cotangent from some tiles. With
    the `records` of all steps, none is taken again.
    """
    (tiles, gains), taken = _sample_tiles(d_outputs, share), tallies()
    parts = len(taken) * max(1, min(_PARTS_A_THREAD, len(tiles) * len(inputs) // (2 * PAGES * len(taken))))
    d_weights, d_inputs = torch.empty(parts, len(weights)), torch.zeros(inputs[0].shape)
    d_last = np.empty((0, 0), np.float32) if d_hidden is None else _columns(d_hidden)
    d_state = np.empty_like(d_last)
    steps = [(x.contiguous(), d.contiguous()) for x, d in zip(inputs, d_outputs, strict=True)]
    addresses = np.array([(x.data_ptr(), d.data_ptr(), 0) for x, d in steps], np.intp)
    addresses[: len(records), 2] = [record.data_ptr() for record in records]
    results = d_weights.numpy(), d_inputs.flatten(1).numpy(), d_state, taken
    _replay(weights.numpy(), tuple(shape), addresses, _columns(hidden), d_last, tiles, gains, *results)
    return d_weights.sum(0), d_inputs, None if d_hidden is None else _from_columns(d_state, hidden)
