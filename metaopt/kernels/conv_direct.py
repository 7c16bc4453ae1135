"""A grouped 3×3 convolution and its two gradients on a CPU, as matrix products that skip the padding.

A job takes one group of a few images. It sorts their pixels by line, by column modulo the stride, by column, and by
image. The pixels that one *tap* of the filters reads for a line of outputs then lie in a row, as do those outputs.
"""

import numpy as np
from numba import prange

from metaopt.kernels import simd
from metaopt.kernels.conv_taps import FILTERS, MAPS, OUTPUTS, TAPS, store_taps, taps_for
from metaopt.kernels.simd import LANES, Array, aligned, compiled, inlined, load_at, parallel, store_at
from metaopt.kernels.simd_blocks import add_product


@inlined
def _place(pixels: Array, y: int, x: int) -> int:
    _, stride, columns, images, channels = pixels.shape
    return ((y * stride + x % stride) * columns + x // stride) * images * channels


@compiled
def _sort(maps: Array, first: int, group: int, pixels: Array, back: bool) -> None:
    """Copies a group's channels of the images from `first` on into `pixels`, or `back`."""
    (_, height, width, everyone), (_, _, _, images, channels) = maps.shape, pixels.shape
    for y in range(height):
        for x in range(width):
            place = _place(pixels, y, x)
            for image in range(images):
                at = (((first + image) * height + y) * width + x) * everyone + group * channels
                for channel in range(0, channels, LANES):
                    if back:
                        store_at(maps, at + channel, load_at(pixels, place + image * channels + channel))
                    else:
                        store_at(pixels, place + image * channels + channel, load_at(maps, at + channel))


@compiled
def _products(wanted: int, x: Array, taps: Array, y: Array, width: int) -> None:
    (height, stride, _, images, inputs), (lines, _, columns, _, outputs), one = x.shape, y.shape, np.intp(1)
    for line in range(lines):
        for tap in range(TAPS):
            source, shift = line * stride + tap // 3 - 1, tap % 3 - 1
            first, end = np.intp(shift < 0), min(columns, (width - 1 - shift) // stride + 1)
            if 0 <= source < height and first < end:
                count, x_at, y_at = (
                    (end - first) * images,
                    _place(x, source, first * stride + shift),
                    _place(y, line, first),
                )
                matrix = taps, tap * taps.shape[2], TAPS * taps.shape[2]
                if wanted == OUTPUTS:
                    add_product((x, x_at, inputs, one), count, inputs, matrix, (y, y_at, outputs), outputs)
                elif wanted == MAPS:
                    add_product((y, y_at, outputs, one), count, outputs, matrix, (x, x_at, inputs), inputs)
                else:
                    add_product((x, x_at, one, inputs), inputs, count, (y, y_at, outputs), matrix, outputs)


@simd.allocating
def _job(
    wanted: int, stride: int, maps: Array, filters: Array, outputs: Array, group: int, first: int, end: int
) -> None:
    (_, height, width, _), (_, lines, columns, _), (count, depth) = maps.shape, outputs.shape, filters.shape
    inputs, inward, back = depth // TAPS, np.bool_(False), np.bool_(True)
    x = aligned((height, stride, columns, end - first, inputs))
    y, taps = aligned((lines, np.intp(1), columns, end - first, count)), taps_for(wanted, filters)
    if wanted != MAPS:
        _sort(maps, first, group, x, inward)
    if wanted != OUTPUTS:
        _sort(outputs, first, group, y, inward)
    _products(wanted, x, taps, y, width)
    if wanted == FILTERS:
        store_taps(taps, filters)
    else:
        _sort(maps if wanted == MAPS else outputs, first, group, x if wanted == MAPS else y, back)


@parallel
def jobs(wanted: int, stride: int, maps: Array, filters: Array, outputs: Array, parts: int) -> None:
    groups, images = filters.shape[1], len(maps)
    for job in prange(groups * parts):
        group, part = divmod(np.intp(job), parts)
        own = filters[part % len(filters), group]
        _job(wanted, stride, maps, own, outputs, group, part * images // parts, (part + 1) * images // parts)
