"""A grouped 3×3 convolution and its two gradients on a CPU, as matrix products that skip the padding.

A job takes one group of a few images. It sorts their pixels by line, by column modulo the stride, by column, and by
image. The pixels that one *tap* of the filters reads for a line of outputs then lie in a row, as do those outputs.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.conv_simd import as_array
from metaopt.kernels.simd import LANES, Array, aligned, compiled, inlined, load_at, parallel, store_at
from metaopt.kernels.simd_blocks import add_product, transpose

_MAPS, _FILTERS, _OUTPUTS = range(3)
_TAPS = 9
_NUMBERS_A_JOB = 2**16  # Of the maps. They stay in the cache, and sums do not depend on the number of threads.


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
    """Taps are [inputs, tap, outputs], or for the maps' gradient [outputs, tap, inputs]."""
    (height, stride, _, images, inputs), (lines, _, columns, _, outputs), one = x.shape, y.shape, np.intp(1)
    for line in range(lines):
        for tap in range(_TAPS):
            source, shift = line * stride + tap // 3 - 1, tap % 3 - 1
            first, end = np.intp(shift < 0), min(columns, (width - 1 - shift) // stride + 1)
            if 0 <= source < height and first < end:
                count, x_at, y_at = (
                    (end - first) * images,
                    _place(x, source, first * stride + shift),
                    _place(y, line, first),
                )
                matrix = taps, tap * taps.shape[2], _TAPS * taps.shape[2]
                if wanted == _OUTPUTS:
                    add_product((x, x_at, inputs, one), count, inputs, matrix, (y, y_at, outputs), outputs)
                elif wanted == _MAPS:
                    add_product((y, y_at, outputs, one), count, outputs, matrix, (x, x_at, inputs), inputs)
                else:
                    add_product((x, x_at, one, inputs), inputs, count, (y, y_at, outputs), matrix, outputs)


@simd.allocating
def _job(
    wanted: int, stride: int, maps: Array, filters: Array, outputs: Array, group: int, first: int, end: int
) -> None:
    (_, height, width, _), (_, lines, columns, _), (count, depth) = maps.shape, outputs.shape, filters.shape
    inputs, zero, inward, back = depth // _TAPS, np.intp(0), np.bool_(False), np.bool_(True)
    x = aligned((height, stride, columns, end - first, inputs))
    y, taps = aligned((lines, np.intp(1), columns, end - first, count)), aligned((inputs, np.intp(_TAPS), count))
    if wanted != _MAPS:
        _sort(maps, first, group, x, inward)
    if wanted != _OUTPUTS:
        _sort(outputs, first, group, y, inward)
    if wanted != _FILTERS:
        transpose((filters, zero, depth), count, depth, (taps, zero, count))
    if wanted == _MAPS:
        by_input, taps = taps, aligned((count, np.intp(_TAPS), inputs))
        for tap in range(_TAPS):
            transpose((by_input, tap * count, _TAPS * count), inputs, count, (taps, tap * inputs, depth))
    _products(wanted, x, taps, y, width)
    if wanted == _FILTERS:
        transpose((taps, zero, count), depth, count, (filters, zero, depth))
    else:
        _sort(maps if wanted == _MAPS else outputs, first, group, x if wanted == _MAPS else y, back)


@parallel
def _jobs(wanted: int, stride: int, maps: Array, filters: Array, outputs: Array, parts: int) -> None:
    groups, images = filters.shape[1], len(maps)
    for job in prange(groups * parts):
        group, part = divmod(np.intp(job), parts)
        own = filters[part % len(filters), group]
        _job(wanted, stride, maps, own, outputs, group, part * images // parts, (part + 1) * images // parts)


def takes(like: Tensor, filters: torch.Size, groups: int) -> bool:
    vectors = filters[1] % LANES == 0 and filters[0] % (groups * LANES) == 0
    return vectors and like.is_cpu and like.dtype == torch.float32


def gradient(maps_shape: torch.Size, filters_shape: torch.Size, stride: int, *operands: Tensor | None) -> Tensor:
    """Of maps, filters and outputs, the one that is None. Maps and outputs are best stored with their channels last."""
    (images, channels, height, width), wanted = maps_shape, [x is None for x in operands].index(True)
    groups = channels // filters_shape[1]
    parts = -(-maps_shape.numel() // (groups * _NUMBERS_A_JOB))
    parts = min(images, parts + parts * groups % 2)  # An odd job would leave a thread idle.
    shapes = (
        (images, height, width, channels),
        (parts if wanted == _FILTERS else 1, groups, filters_shape[0] // groups, filters_shape[1] * _TAPS),
        (images, -(-height // stride), -(-width // stride), filters_shape[0]),
    )
    result = torch.empty(shapes[wanted], dtype=torch.float32)
    arrays = (
        as_array(result if x is None else x if n == _FILTERS else x.permute(0, 2, 3, 1)).reshape(shapes[n])
        for n, x in enumerate(operands)
    )
    simd.threads()
    _jobs(wanted, stride, *arrays, parts)
    if wanted == _FILTERS:
        return (result.sum(0) if parts > 1 else result).view(filters_shape)
    return result.permute(0, 3, 1, 2)
