"""The CPU loops of `conv_norm`, over maps [images, height, width, channels], one channel to a vector lane.

`pool` is 1 for 2×2 windows and 0 for single pixels. An operand with no images is absent. `terms` have a row of
coefficients for each operand: 1, the maps, and those that follow.
"""

import numpy as np
from numba import prange

from metaopt.kernels.conv_simd import chosen, offset, read, write
from metaopt.kernels.simd import LANES, Array, Vector, compiled, if_equal, inlined, parallel, splat

_NUMBERS_A_JOB = 2**15  # Fixed, so that sums do not depend on the number of threads.


@inlined
def _unpooled(pooled: Array, choices: Array, pool: int, image: int, y: int, x: int, channel: int) -> Vector:
    """The pooled value in the lanes that chose pixel (y, x), and zero in the others."""
    if not len(pooled) or y >> pool >= pooled.shape[1] or x >> pool >= pooled.shape[2]:
        return splat(0)
    at = offset(pooled, image, y >> pool, x >> pool, channel)
    return if_equal(read(choices, at), 2 * (y & pool) + (x & pool), read(pooled, at), 0)


@compiled
def _sum_line(maps: Array, standard: Array, pooled: Array, choices: Array, others: Array, pool: int,
              image: int, y: int, totals: Array) -> None:  # fmt: skip
    _, _, width, channels = maps.shape
    for channel in range(0, channels, LANES):
        mean, found = read(standard, channel), (splat(0), splat(0), splat(0))
        for x in range(width):
            at, u = offset(maps, image, y, x, channel), _unpooled(pooled, choices, pool, image, y, x, channel)
            a = read(others, at) if len(others) else u
            found = found[0] + a, found[1] + a * (read(maps, at) - mean), found[2] + a * u
        found = found[0], found[1] * read(standard, channels + channel), found[2]
        for k in range(3):
            write(totals, k * channels + channel, read(totals, k * channels + channel) + found[k])


@parallel
def sums(maps: Array, standard: Array, pooled: Array, choices: Array, others: Array, pool: int) -> Array:
    """Σ a, Σ a·(maps − standard[0])·standard[1] and Σ a·u, where u is unpooled, and a is `others` or else u."""
    images, height, _, channels = maps.shape
    jobs = min(images * height, 1 + maps.size // _NUMBERS_A_JOB)
    parts, totals = np.empty((jobs, 3, channels), np.float32), np.zeros((3, channels))
    for job in prange(jobs):
        parts[job].fill(0)
        for line in range(np.intp(job) * images * height // jobs, np.intp(job + 1) * images * height // jobs):
            _sum_line(maps, standard, pooled, choices, others, pool, line // height, line % height, parts[job])
    for job in range(jobs):
        for k in range(3):
            for channel in range(channels):
                totals[k, channel] += parts[job, k, channel]
    return totals


@inlined
def _blend(maps: Array, terms: Array, others: Array, at: int, channel: int) -> Vector:
    """The first two terms, and the last on `others`."""
    rows, channels = terms.shape
    value = read(terms, channel) + read(terms, channels + channel) * read(maps, at)
    return value + read(terms, (rows - 1) * channels + channel) * read(others, at) if len(others) else value


@compiled
def _combine_line(maps: Array, terms: Array, pooled: Array, choices: Array, others: Array, out: Array, pool: int,
                  image: int, y: int) -> None:  # fmt: skip
    _, _, width, channels = maps.shape
    for x in range(width):
        for channel in range(0, channels, LANES):
            at, u = offset(maps, image, y, x, channel), _unpooled(pooled, choices, pool, image, y, x, channel)
            write(out, at, _blend(maps, terms, others, at, channel) + read(terms, 2 * channels + channel) * u)


@parallel
def combine(maps: Array, terms: Array, pooled: Array, choices: Array, others: Array, out: Array, pool: int) -> None:
    """The sum of terms on 1, the maps, the unpooled values and `others`."""
    images, height, _, _ = maps.shape
    for line in prange(images * height):
        image, y = divmod(np.intp(line), height)
        _combine_line(maps, terms, pooled, choices, others, out, pool, image, y)


@compiled
def _pick_line(maps: Array, terms: Array, others: Array, choices: Array, out: Array, pool: int, choose: bool,
               image: int, y: int) -> None:  # fmt: skip
    _, _, width, channels = maps.shape
    for x in range(out.shape[2]):
        for channel in range(0, channels, LANES):
            upper, at = offset(maps, image, y << pool, x << pool, channel), offset(out, image, y, x, channel)
            a = b = c = d = _blend(maps, terms, others, upper, channel)
            if pool:
                b = _blend(maps, terms, others, upper + channels, channel)
                c = _blend(maps, terms, others, upper + width * channels, channel)
                d = _blend(maps, terms, others, upper + (width + 1) * channels, channel)
            write(out, at, chosen((a, b, c, d), choose, choices, at))


@parallel
def pick(maps: Array, terms: Array, others: Array, choices: Array, out: Array, pool: int, choose: bool) -> None:
    """The chosen values of the sum of terms on 1, the maps and `others`."""
    images, height, _, _ = out.shape
    for line in prange(images * height):
        image, y = divmod(np.intp(line), height)
        _pick_line(maps, terms, others, choices, out, pool, choose, image, y)
