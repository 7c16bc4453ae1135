"""The LSTM stack's arithmetic on a CPU, for one tile of coordinates, with one to a vector lane.

A tile is worked on a *tape* that stays in the cache, with a *page* for each step. A page has rows of lanes: the
operands (input, previous output, 1) of each layer and of the head, then the *record* of each layer's four gates and
cell, then the head's outputs. A step may put its record elsewhere, which spares the backward pass from taking that step
again. Going backward, cotangents take the place of the page's gates and outputs.
"""

from metaopt.kernels import simd
from metaopt.kernels.simd import (
    HALF,
    LANES,
    Array,
    Vector,
    compiled,
    inlined,
    load,
    load_at,
    load_some,
    prefetch,
    sigmoid,
    splat,
    store,
    store_some,
    tanh,
)
from metaopt.kernels.simd_blocks import SUM_COLUMNS, SUM_ROWS, SUMS, TALL, add_lane_sums, times_rows

PAGES = 20  # The weights' gradient is summed over this many at once. More would not stay in the cache.
_LINE = 16  # Numbers in a cache line.
Sizes = tuple[int, int, int, int]  # A StackShape as a plain tuple, which numba dispatches on far faster.
Span = tuple[int, int]  # A tile's first column, and how many of its lanes are in use.
Soon = tuple[tuple[Array, ...], int]  # States that are needed soon, and the first column of that tile, or -1.


@inlined
def layer_of(sizes: Sizes, layer: int) -> tuple[int, int, int, int]:
    """Where a layer's weights begin, their rows and columns, and where its operands begin on a page.

    The head counts as the layer after the last.
    """
    inputs, width, layers, outputs = sizes
    if layer == 0:
        return 0, 4 * width, inputs + width + 1, 0
    before = inputs - width + layer * (2 * width + 1)
    rows, columns = (outputs, width + 1) if layer == layers else (4 * width, 2 * width + 1)
    return 4 * width * before, rows, columns, before


@inlined
def gates_of(sizes: Sizes, layer: int) -> int:
    inputs, width, layers, _ = sizes
    return inputs + 1 + layers * (2 * width + 1) + 5 * width * layer


@inlined
def record_rows(sizes: Sizes) -> int:
    return 5 * sizes[1] * sizes[2]


@inlined
def page_rows(sizes: Sizes) -> int:
    return gates_of(sizes, sizes[2]) + sizes[3]


@simd.allocating
def blank_tape(sizes: Sizes, pages: int) -> Array:
    """Blocks of sums may run past the last page, so rows follow it. Those sums are never used."""
    tape = simd.unset((pages * page_rows(sizes) + SUM_ROWS + SUM_COLUMNS, LANES))
    for page in range(pages):
        for layer in range(sizes[2] + 1):
            _, _, columns, x = layer_of(sizes, layer)
            store(tape, page * page_rows(sizes) + x + columns - 1, splat(1))
    return tape


@compiled
def copy(matrix: Array, first_row: int, rows: int, span: Span, tape: Array, top: int, out: bool) -> None:
    """Copies a tile's columns of a matrix to the tape, or `out` of it. Spare lanes get zeros, and so no gradient."""
    first, count = span
    for row in range(rows):
        at = (first_row + row) * matrix.shape[1] + first
        if out:
            store_some(matrix, at, count, load(tape, top + row))
        else:
            store(tape, top + row, load_at(matrix, at) if count >= LANES else load_some(matrix, at, count))


@compiled
def copy_state(state: Array, sizes: Sizes, span: Span, tape: Array, page: int, out: bool) -> None:
    width = sizes[1]
    for layer in range(sizes[2]):
        _, _, columns, x = layer_of(sizes, layer)
        copy(state, 2 * layer * width, width, span, tape, page + x + columns - 1 - width, out)
        copy(state, (2 * layer + 1) * width, width, span, tape, page + gates_of(sizes, layer) + 4 * width, out)


@inlined
def _fetch(soon: Soon, row: int) -> None:
    """A state has more rows than a CPU's own prefetcher can follow."""
    states, first = soon
    if first >= 0:
        for state in states:
            for end in range(_LINE - 1, LANES, _LINE):
                prefetch(state, row * state.shape[1] + first + end)


@compiled
def forward(weights: Array, sizes: Sizes, tape: Array, page: int, after: int, record: Array, soon: Soon) -> None:
    """Takes a step, fills in its `record`, and puts the new state on the page `after`, which may be the same.

    Each loop has one nonlinearity, since the constants of two would not fit in 16 registers.
    """
    _, width, layers, _ = sizes
    for layer in range(layers):
        start, rows, columns, x = layer_of(sizes, layer)
        gates, cells = 5 * width * layer, gates_of(sizes, layer) + 4 * width
        times_rows((weights, start, columns, 1), rows, columns, tape, page + x, record, gates)
        for row in range(2 * width):
            store(record, gates + row, sigmoid(load(record, gates + row)))
            _fetch(soon, 2 * layer * width + row)
        for at in range(gates + 3 * width, gates + 4 * width):
            store(record, at, sigmoid(load(record, at)))
        for unit in range(width):
            at = gates + unit
            i, f, g = load(record, at), load(record, at + width), tanh(load(record, at + 2 * width))
            cell = f * load(tape, page + cells + unit) + i * g
            store(record, at + 2 * width, g)
            store(record, at + 4 * width, cell)
            store(tape, after + cells + unit, cell)
        for unit in range(width):
            h = load(record, gates + 3 * width + unit) * tanh(load(record, gates + 4 * width + unit))
            _put_output(tape, page, after, x + columns + unit, width, h)


@inlined
def _put_output(tape: Array, page: int, after: int, row: int, width: int, h: Vector) -> None:
    """It is the next layer's input, in that `row`, and the layer's own at the next step."""
    store(tape, page + row, h)
    store(tape, after + row - width - 1, h)


@compiled
def backward(weights: Array, sizes: Sizes, tape: Array, page: int, record: Array, d_page: Array, to_inputs: bool,
              due: Array, soon: Soon) -> None:  # fmt: skip
    """Takes the cotangents of all operands and cells, which fill `d_page`, one step back.

    It also fills in the layers' outputs from the step's `record`, and fetches the one that is `due` next. A CPU
    awaits only two dozen lines at once, so a few are asked for before each block of a product.
    """
    (inputs, width, layers, _), lines = sizes, record_rows(sizes) * LANES // _LINE
    passed, total = 0, width * (2 * layers - 1)  # Rows of the layers' products.
    for layer in range(layers, -1, -1):
        start, rows, columns, x = layer_of(sizes, layer)
        gates = gates_of(sizes, layer)
        units = width if layer < layers else 0
        for unit in range(units):
            at = 5 * width * layer + unit
            squashed = tanh(load(record, at + 4 * width))
            store(d_page, gates + unit, squashed)  # These rows are spare.
            _put_output(
                tape, page, page + page_rows(sizes), x + columns + unit, width, load(record, at + 3 * width) * squashed
            )
        for unit in range(units):
            at, to, row = 5 * width * layer + unit, page + gates + unit, x + columns + unit
            i, f = load(record, at), load(record, at + width)
            g, o, cell = load(record, at + 2 * width), load(record, at + 3 * width), load(record, at + 4 * width)
            squashed = load(d_page, gates + unit)
            through_o = (load(d_page, row - width - 1) + load(d_page, row)) * o
            d_cell = load(d_page, gates + 4 * width + unit) + through_o * (1 - squashed * squashed)
            through_i = d_cell * i
            store(tape, to, through_i * g * (1 - i))
            store(tape, to + width, d_cell * (cell - i * g) * (1 - f))
            store(tape, to + 2 * width, through_i * (1 - g * g))
            store(tape, to + 3 * width, through_o * squashed * (1 - o))
            store(d_page, gates + 4 * width + unit, d_cell * f)
        done = 0 if layer or to_inputs else inputs
        while done < columns - 1:
            block = columns - 1 - done if columns - 1 - done < 2 * TALL or not units else TALL
            before, passed = passed, min(passed + block, total) if units else passed
            for line in range(before * lines // total, passed * lines // total):
                prefetch(due, line * _LINE)
            for row in range(before * 2 * layers * width // total, passed * 2 * layers * width // total):
                _fetch(soon, row)
            times_rows((weights, start + done, 1, columns), block, rows, tape, page + gates, d_page, x + done)
            done += block


@simd.allocating
def blank_sums(sizes: Sizes) -> Array:
    inputs, width, layers, outputs = sizes
    blocks = (layers + 1) * (max(4 * width, outputs) // SUM_ROWS + 1) * ((inputs + 2 * width) // SUM_COLUMNS + 1)
    return simd.aligned((blocks, SUMS))


@compiled
def add_gradient(sizes: Sizes, tape: Array, pages: int, sums: Array) -> None:
    """Adds the gates' cotangents times the operands, over the first pages, to one block of sums after another."""
    size = page_rows(sizes) * LANES
    for page in range(0, pages, PAGES):
        at = 0
        for layer in range(sizes[2] + 1):
            _, rows, columns, x = layer_of(sizes, layer)
            for column in range(x, x + columns, SUM_COLUMNS):  # The larger side of a block stays in the nearest cache.
                for row in range(gates_of(sizes, layer), gates_of(sizes, layer) + rows, SUM_ROWS):
                    d_gates = tape, page * size + row * LANES, LANES, size
                    operands = tape, page * size + column * LANES, LANES, size
                    add_lane_sums(d_gates, operands, min(PAGES, pages - page), HALF, sums, at)
                    at += SUMS


@compiled
def unpack(sizes: Sizes, sums: Array, d_weights: Array) -> None:
    at = 0
    for layer in range(sizes[2] + 1):
        start, rows, columns, _ = layer_of(sizes, layer)
        for left in range(0, columns, SUM_COLUMNS):
            for top in range(0, rows, SUM_ROWS):
                for i in range(min(SUM_ROWS, rows - top)):
                    count = min(SUM_COLUMNS, columns - left)
                    block_row = load_some(sums, at + i * SUM_COLUMNS, count)
                    store_some(d_weights, start + (top + i) * columns + left, count, block_row)
                at += SUMS
