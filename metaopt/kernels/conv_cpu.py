"""A grouped 3×3 convolution and its two gradients on a CPU: picks a kernel, and cuts the work into jobs."""

import math

import torch
from torch import Tensor

from metaopt.kernels import conv_direct, conv_winograd, simd
from metaopt.kernels.conv_simd import as_array
from metaopt.kernels.conv_taps import FILTERS, TAPS
from metaopt.kernels.conv_winograd import TILE
from metaopt.kernels.simd import LANES

_NUMBERS_A_JOB = 2**16  # Of the maps, which the direct kernel keeps in the cache.
_TILES_A_JOB, _FEWEST_TILES = 160, 16  # Each job transforms the filters anew.
_NARROW = 8  # Below this width, much of what the library multiplies is padding.


def _tiles(maps: torch.Size, filters: torch.Size, stride: int) -> int:
    """For Winograd's kernel. 0 if they would be mostly padding, or too few to repay transforming the filters."""
    images, _, height, width = maps
    each = -(-height // TILE) * -(-width // TILE)
    full, enough = height * width > 0.6 * each * TILE**2, images * each >= max(_FEWEST_TILES, filters[1] // 8)
    return images * each if stride == 1 and full and enough else 0


def _parts(maps: torch.Size, groups: int, tiles: int, wanted: int, threads: int) -> int:
    """The jobs of one group. Where their results are summed, they do not depend on the number of threads."""
    if tiles and wanted != FILTERS:
        return min(tiles // _FEWEST_TILES, threads // math.gcd(threads, groups))
    parts = -(-tiles // _TILES_A_JOB) if tiles else -(-maps.numel() // (groups * _NUMBERS_A_JOB))
    return min(tiles or maps[0], parts + parts * groups % 2)  # An odd job would leave a thread idle.


def takes(maps: torch.Size, filters: torch.Size, stride: int, *operands: Tensor | None) -> bool:
    """Whether `gradient` can do this, and sooner than the library."""
    like, groups = next(x for x in operands if x is not None), maps[1] // filters[1]
    if not like.is_cpu or like.dtype != torch.float32 or filters[1] % LANES or filters[0] % (groups * LANES):
        return False
    return stride > 1 or operands[FILTERS] is None or maps[3] < _NARROW or _tiles(maps, filters, stride) > 0


def gradient(maps_shape: torch.Size, filters_shape: torch.Size, stride: int, *operands: Tensor | None) -> Tensor:
    """Of maps, filters and outputs, the one that is None. Maps and outputs are best stored with their channels last."""
    (images, channels, height, width), wanted = maps_shape, [x is None for x in operands].index(True)
    groups, tiles = channels // filters_shape[1], _tiles(maps_shape, filters_shape, stride)
    parts = _parts(maps_shape, groups, tiles, wanted, simd.threads())
    shapes = (
        (images, height, width, channels),
        (parts if wanted == FILTERS else 1, groups, filters_shape[0] // groups, filters_shape[1] * TAPS),
        (images, -(-height // stride), -(-width // stride), filters_shape[0]),
    )
    result = torch.empty(shapes[wanted], dtype=torch.float32)
    arrays = (
        as_array(result if x is None else x if n == FILTERS else x.permute(0, 2, 3, 1)).reshape(shapes[n])
        for n, x in enumerate(operands)
    )
    if tiles:
        conv_winograd.jobs(wanted, *arrays, tiles, parts)
    else:
        conv_direct.jobs(wanted, stride, *arrays, parts)
    if wanted == FILTERS:
        return (result.sum(0) if parts > 1 else result).view(filters_shape)
    return result.permute(0, 3, 1, 2)
