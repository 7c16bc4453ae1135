"""The CPU loops of `conv_stem`. Maps are [images, height, width, channels], one channel to a vector lane.

The threads share out *bands*: the upper and lower halves of each image.
"""

import numpy as np
from numba import prange

from metaopt.kernels.conv_simd import Window, chosen, offset, read, write
from metaopt.kernels.simd import (
    HALF,
    LANES,
    Array,
    aligned,
    compiled,
    if_equal,
    inlined,
    load_half_at,
    multiply_add,
    parallel,
    splat,
    store_at,
)

BANDS = 2
MOST_CHANNELS = 3  # Of the images that the stem takes.
PATCH = 32  # Room for 3×3 of their pixels, and a 1 that carries the bias.


@inlined
def _band(band: int, lines: int) -> range:
    return range(band * lines // BANDS, (band + 1) * lines // BANDS)


@compiled
def _unfold_line(padded: Array, image: int, y: int, patches: Array) -> None:
    """Whole vectors are copied: what spills over is overwritten by the next copy, or never used."""
    _, _, width, channels = padded.shape
    for x in range(width - 2):
        for dy in range(3):
            for k in range(0, 3 * MOST_CHANNELS, HALF):
                store_at(
                    patches,
                    x * PATCH + 3 * channels * dy + k,
                    load_half_at(padded, offset(padded, image, y + dy, x, k)),
                )
        patches[np.uint64(x * PATCH + 9 * channels)] = 1


@inlined
def _four(values: Array, start: int, second: int, third: int) -> Window:
    at, right, down = np.uint64(start), np.uint64(second), np.uint64(third)  # Unsigned indices need no wrapping.
    return values[at], values[at + right], values[at + down], values[at + down + right]


@compiled
def _stem_line(patches: Array, filters: Array, choose: bool, choices: Array, out: Array, start: int) -> None:
    depth, count = filters.shape
    _, _, width, channels = out.shape
    for x in range(width):
        for channel in range(0, count, LANES):
            window: Window = splat(0), splat(0), splat(0), splat(0)
            for k in range(depth):
                pixels = _four(patches, 2 * x * PATCH + k, PATCH, 2 * width * PATCH)
                window = multiply_add(window, pixels, read(filters, k * count + channel))
            at = start + x * channels + channel
            write(out, at, chosen(window, choose, choices, at))


@parallel
def stem(padded: Array, filters: Array, choose: bool, choices: Array, out: Array) -> None:
    """Convolution, ReLU and pooling in one, so that the full-size map is never written."""
    rows, _, count = filters.shape
    images, height, width, _ = out.shape
    share = rows * images // len(padded)
    for job in prange(rows * images * BANDS):
        row, image, band = job // BANDS // images, np.int64(job // BANDS % images), np.int64(job % BANDS)
        source = np.int64(row // share * images + image)
        patches = aligned(((4 * width + 2) * PATCH,))
        for y in _band(band, height):
            _unfold_line(padded, source, 2 * y, patches)
            _unfold_line(padded, source, 2 * y + 1, patches[2 * width * PATCH :])
            _stem_line(patches, filters[row], choose, choices, out, offset(out, image, y, 0, np.int64(row * count)))


@compiled
def _add_products(patches: Array, vectors: Array, pixels: int, sums: Array) -> None:
    """sums += patchesᵀ · vectors."""
    depth, count = sums.shape
    for channel in range(0, count, LANES):
        for k in range(0, depth, 4):
            block: Window = splat(0), splat(0), splat(0), splat(0)
            for x in range(pixels):
                block = multiply_add(block, _four(patches, x * PATCH + k, 1, 2), read(vectors, x * count + channel))
            for i in range(4):
                at = (k + i) * count + channel
                write(sums, at, read(sums, at) + block[i])


@compiled
def _unpool_line(pooled: Array, choices: Array, image: int, y: int, first: int, line: Array) -> None:
    width, count = line.shape
    for channel in range(0, count, LANES):
        for x in range(width // 2):
            at = offset(pooled, image, y >> 1, x, first + channel)
            choice, value = read(choices, at), read(pooled, at)
            for dx in range(2):
                write(line, (2 * x + dx) * count + channel, if_equal(choice, 2 * (y & 1) + dx, value, 0))


@parallel
def stem_transposed(padded: Array, pooled: Array, choices: Array, sums: Array) -> None:
    """Add the gradient of the stem's filters to sums[row, band]."""
    rows, _, _, count = sums.shape
    images, height, width, _ = pooled.shape
    share = rows * images // len(padded)
    for job in prange(rows * images * BANDS):
        row, image, band = job // BANDS // images, np.int64(job // BANDS % images), np.int64(job % BANDS)
        source = np.int64(row // share * images + image)
        patches, line = aligned(((2 * width + 2) * PATCH,)), aligned((2 * width, count))
        for y in _band(band, 2 * height):
            _unfold_line(padded, source, y, patches)
            _unpool_line(pooled, choices, image, y, np.int64(row * count), line)
            _add_products(patches, line, 2 * width, sums[row, image * BANDS + band])


@parallel
def patch_products(padded: Array, sums: Array) -> None:
    """Add Σ patch·patchᵀ to each band's sums."""
    images, height, width = len(padded), padded.shape[1] - 2, padded.shape[2] - 2
    for job in prange(images * BANDS):
        image, band = divmod(np.int64(job), BANDS)
        patches = aligned(((width + 1) * PATCH,))
        for y in _band(band, height):
            _unfold_line(padded, image, y, patches)
            _add_products(patches, patches, width, sums[job])
