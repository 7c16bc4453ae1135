"""The CPU loops of a convolutional block. Maps are [images, height, width, channels], one channel to a vector lane.

`choices` holds, for each pooled value, the corner 0 … 3 of the 2×2 window that it comes from, or DEAD where the ReLU
cuts it off. The threads share out *bands*: the upper and lower halves of each image.
"""

import numpy as np
from numba import prange

from metaopt.kernels.conv_simd import if_equal, if_greater, read, write
from metaopt.kernels.simd import (
    HALF,
    LANES,
    Array,
    Vector,
    aligned,
    compiled,
    inlined,
    load_half_at,
    multiply_add,
    parallel,
    splat,
    store_at,
)

BANDS = 2
DEAD = 4
MOST_CHANNELS = 3  # Of the images that the stem takes.
PATCH = 32  # Room for 3×3 of their pixels, and a 1 that carries the bias.
Window = tuple[Vector, ...]


@inlined
def _band(band: int, lines: int) -> range:
    return range(band * lines // BANDS, (band + 1) * lines // BANDS)


@inlined
def _offset(maps: Array, image: int, y: int, x: int, channel: int) -> int:
    _, height, width, channels = maps.shape
    return ((image * height + y) * width + x) * channels + channel


@inlined
def _largest(window: Window) -> Vector:
    """The corner of the largest value; the first among equals, as in torch."""
    upper, lower = (
        if_greater(window[1], window[0], window[1], window[0]),
        if_greater(window[3], window[2], window[3], window[2]),
    )
    return if_greater(lower, upper, if_greater(window[3], window[2], 3, 2), if_greater(window[1], window[0], 1, 0))


@inlined
def _pick(window: Window, choice: Vector) -> Vector:
    lower = if_equal(choice, 2, window[2], if_equal(choice, 3, window[3], 0))
    return if_equal(choice, 0, window[0], if_equal(choice, 1, window[1], lower))


@inlined
def _unpooled(pooled: Array, choices: Array, image: int, y: int, x: int, channel: int) -> Vector:
    """The pooled value in the lanes that chose pixel (y, x), and zero in the others."""
    if y >> 1 >= pooled.shape[1] or x >> 1 >= pooled.shape[2]:
        return splat(0)
    at = _offset(pooled, image, y >> 1, x >> 1, channel)
    return if_equal(read(choices, at), 2 * (y & 1) + (x & 1), read(pooled, at), 0)


@compiled
def _pool_line(maps: Array, signs: Array, choices: Array, pooled: Array, image: int, y: int) -> None:
    _, _, width, channels = maps.shape
    for x in range(width // 2):
        for channel in range(0, channels, LANES):
            upper, at = _offset(maps, image, 2 * y, 2 * x, channel), _offset(pooled, image, y, x, channel)
            lower = upper + width * channels
            a, b, c, d = (
                read(maps, upper),
                read(maps, upper + channels),
                read(maps, lower),
                read(maps, lower + channels),
            )
            if signs.size:
                sign = read(signs, channel)
                write(choices, at, _largest((a * sign, b * sign, c * sign, d * sign)))
            write(pooled, at, _pick((a, b, c, d), read(choices, at)))


@compiled
def _sum_line(maps: Array, others: Array, sums: Array, image: int, y: int) -> None:
    _, _, width, channels = maps.shape
    for channel in range(0, channels, LANES):
        total, product = splat(0), splat(0)
        for x in range(width):
            at = _offset(maps, image, y, x, channel)
            total, product = total + read(maps, at), product + read(maps, at) * read(others, at)
        write(sums, channel, read(sums, channel) + total)
        write(sums, channels + channel, read(sums, channels + channel) + product)


@parallel
def summarise(maps: Array, others: Array, signs: Array, choices: Array, pooled: Array, sums: Array) -> None:
    """Pool the maps, and add Σ maps and Σ maps·others to each band's sums. Given signs, make the choices first."""
    images, height, _, _ = maps.shape
    for job in prange(images * BANDS):
        image, band = divmod(np.int64(job), BANDS)
        for y in _band(band, height):
            _sum_line(maps, others, sums[job], image, y)
            if y % 2 and pooled.size:
                _pool_line(maps, signs, choices, pooled, image, y // 2)


@compiled
def _spread_line(pooled: Array, choices: Array, line: Array, maps: Array, out: Array, image: int, y: int) -> None:
    _, _, width, channels = maps.shape
    for x in range(width):
        for channel in range(0, channels, LANES):
            at = _offset(maps, image, y, x, channel)
            affine = read(line, channel) + read(line, channels + channel) * read(maps, at)
            write(out, at, affine + _unpooled(pooled, choices, image, y, x, channel))


@parallel
def spread(pooled: Array, choices: Array, line: Array, maps: Array, out: Array) -> None:
    """The transpose of `summarise`: out = unpooled + line[0] + line[1]·maps."""
    images, height, _, _ = maps.shape
    for job in prange(images * BANDS):
        image, band = divmod(np.int64(job), BANDS)
        for y in _band(band, height):
            _spread_line(pooled, choices, line, maps, out, image, y)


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
                    load_half_at(padded, _offset(padded, image, y + dy, x, k)),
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
            choice = _largest(window) if choose else read(choices, at)
            value = _pick(window, choice)
            if choose:
                write(choices, at, if_greater(value, 0, choice, DEAD))
                value = if_greater(0, value, 0, value)
            write(out, at, value)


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
            _stem_line(patches, filters[row], choose, choices, out, _offset(out, image, y, 0, np.int64(row * count)))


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
            at = _offset(pooled, image, y >> 1, x, first + channel)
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
