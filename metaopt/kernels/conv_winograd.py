"""A grouped 3×3 convolution of stride 1 and its two gradients on a CPU, by Winograd's F(4×4, 3×3) (Lavin & Gray 2016).

A *tile* is 4×4 outputs, and it reads 6×6 inputs. With three small fixed matrices, the tile is Aᵀ·(Bᵀ·x·B ⊙ G·w·Gᵀ)·A.
That takes 36 products for each pair of channels in place of 144: one matrix product in each of 36 *planes*.

Transforms reach their vectors through *tables* of addresses, so a tile at the border is like any other. Its entries
outside the image point at a spare pixel.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from metaopt.kernels import simd
from metaopt.kernels.conv_taps import FILTERS, MAPS, TAPS, store_taps, taps_for
from metaopt.kernels.simd import HALF, LANES, Array, aligned, compiled, parallel, prefetch, unset
from metaopt.kernels.simd_blocks import Emitter, multiply, product

TILE = 4
_PLANES = 36
_TILES_AT_ONCE = 40  # Their planes stay in the cache.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])  # They round far less than the usual ±1 and ±2.


def _values(terms: int) -> Array:
    """Takes a polynomial's coefficients to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transform(matrix: Array) -> Any:
    """transform(source, at, target, to) writes M·S·Mᵀ, for half vectors that lie so far past the tables' addresses."""

    @intrinsic
    def transform(_: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            code = Emitter(context, builder)

            def pointer(argument: int, entry: int) -> Any:
                table = context.make_array(signature.args[argument])(context, builder, args[argument]).data
                address = builder.load(cgutils.gep(builder, table, entry))
                return builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [args[argument + 1]])

            rows, columns = matrix.shape
            halfway = []
            for j in range(columns):
                column = [code.load(pointer(0, i * columns + j)) for i in range(columns)]
                halfway.append([code.combine(factors, column) for factors in matrix])
            for i, row in enumerate(zip(*halfway, strict=True)):
                for j in range(rows):
                    code.store(pointer(2, i * rows + j), code.combine(matrix[j], row))

        return types.void(source, types.intp, target, types.intp), emit

    return transform


_BT = np.linalg.inv(_values(6)).T.round(12)
_SCALES = np.array([row[row != 0][-1:] for row in _BT])  # Moved into G, they leave a factor of 1 in each row of Bᵀ.
_A, _G = _values(TILE), _values(3) * _SCALES
_from_inputs, _from_outputs, _to_outputs, _from_taps, _to_taps = map(_transform, (_BT / _SCALES, _A, _A.T, _G, _G.T))


@simd.allocating
def _table(array: Array, count: int, step: int) -> Array:
    return np.intp(array.ctypes.data) + 4 * step * np.arange(count)


@simd.allocating
def _planes(size: int) -> tuple[Array, Array]:
    """Planes and their table. A line of padding keeps them from all meeting in one set of the cache."""
    planes = unset((np.intp(_PLANES), size + 16))
    return planes, _table(planes, np.intp(_PLANES), planes.shape[1])


@compiled
def _locate(table: Array, maps: Array, channel: int, tile: int, margin: int, spare: Array) -> None:
    """Fills the table with the pixels of a tile and its margin."""
    _, height, width, channels = maps.shape
    lines, columns, side = -(-height // TILE), -(-width // TILE), TILE + 2 * margin
    image, line, column = tile // (lines * columns), tile // columns % lines, tile % columns
    top, left = line * TILE - margin, column * TILE - margin
    for y in range(top, top + side):
        for x in range(left, left + side):
            at = ((image * height + y) * width + x) * channels + channel
            address = np.intp(maps.ctypes.data) + 4 * at
            inside = 0 <= y < height and 0 <= x < width
            table[(y - top) * side + x - left] = address if inside else np.intp(spare.ctypes.data)
            for line in 0, 16:  # For the tile after the next.
                prefetch(maps, at + 2 * TILE * channels + line)


@simd.allocating
def _job(wanted: int, maps: Array, filters: Array, outputs: Array, group: int, first: int, end: int) -> None:
    """The maps' gradient is the outputs' convolution with the filters turned half round."""
    taps = taps_for(wanted, filters)
    source, target = (outputs, maps) if wanted == MAPS else (maps, outputs)
    (ins, _, outs), at_once, zero, one = taps.shape, min(_TILES_AT_ONCE, end - first), np.intp(0), np.intp(1)
    (x, x_table), (w, w_table), (y, y_table) = _planes(at_once * ins), _planes(ins * outs), _planes(at_once * outs)
    tap_table, pixels = _table(taps, np.intp(TAPS), outs), np.empty(_PLANES, np.intp)
    zeros, waste = aligned((max(ins, outs),)), aligned((outs,))
    if wanted == MAPS:
        tap_table = tap_table[::-1].copy()
    for i in range(0 if wanted == FILTERS else ins):
        for o in range(0, outs, HALF):
            _from_taps(tap_table, i * TAPS * outs + o, w_table, i * outs + o)
    for start in range(first, end, at_once):
        tiles = min(at_once, end - start)
        for tile in range(tiles):
            _locate(pixels, source, group * ins, start + tile, one, zeros)
            for i in range(0, ins, HALF):
                _from_inputs(pixels, i, x_table, tile * ins + i)
        if wanted == FILTERS:
            for tile in range(tiles):
                _locate(pixels, target, group * outs, start + tile, zero, zeros)
                for o in range(0, outs, HALF):
                    _from_outputs(pixels, o, y_table, tile * outs + o)
            for p in range(_PLANES):
                left = x[p], zero, one, ins
                multiply(left, ins, tiles, (y[p], zero, outs), (w[p], zero, outs), outs, start > first)
            continue
        for p in range(_PLANES):
            for o in range(0, outs, LANES):
                product((x[p], zero, ins, one), tiles, ins, (w[p], o, HALF, outs), (y[p], o, outs, HALF), False)
        for tile in range(tiles):
            _locate(pixels, target, group * outs, start + tile, zero, waste)
            for o in range(0, outs, HALF):
                _to_outputs(y_table, tile * outs + o, pixels, o)
    if wanted == FILTERS:
        for i in range(ins):
            for o in range(0, outs, HALF):
                _to_taps(w_table, i * outs + o, tap_table, i * TAPS * outs + o)
        store_taps(taps, filters)
    simd.keep((taps, x, w, y, zeros, waste))


@parallel
def jobs(wanted: int, maps: Array, filters: Array, outputs: Array, tiles: int, parts: int) -> None:
    """Maps and outputs have their channels last. Filters are [1 or parts, groups, outputs, inputs·taps]."""
    for job in prange(filters.shape[1] * parts):
        group, part = divmod(np.intp(job), parts)
        own = filters[part % len(filters), group]
        _job(wanted, maps, own, outputs, group, part * tiles // parts, (part + 1) * tiles // parts)
