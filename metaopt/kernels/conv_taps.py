"""One group's 3×3 filters as the CPU's convolutions want them: by *tap*, with vectors along the result's channels."""

import numpy as np

from metaopt.kernels import simd
from metaopt.kernels.simd import Array, aligned, compiled, unset
from metaopt.kernels.simd_blocks import transpose

MAPS, FILTERS, OUTPUTS = range(3)  # Which of a convolution's operands is wanted.
TAPS = 9


@simd.allocating
def taps_for(wanted: int, filters: Array) -> Array:
    """From [outputs, inputs·taps] to [inputs, tap, outputs], or for the maps' gradient [outputs, tap, inputs].

    For the filters' own gradient they are zeros.
    """
    (outputs, depth), zero = filters.shape, np.intp(0)
    inputs = depth // TAPS
    if wanted == FILTERS:
        return aligned((inputs, np.intp(TAPS), outputs))
    by_input = unset((inputs, np.intp(TAPS), outputs))
    transpose((filters, zero, depth), outputs, depth, (by_input, zero, outputs))
    if wanted == OUTPUTS:
        return by_input
    by_output = unset((outputs, np.intp(TAPS), inputs))
    for tap in range(TAPS):
        transpose((by_input, tap * outputs, TAPS * outputs), inputs, outputs, (by_output, tap * inputs, depth))
    return by_output


@compiled
def store_taps(taps: Array, filters: Array) -> None:
    outputs, depth = filters.shape
    transpose((taps, np.intp(0), outputs), depth, outputs, (filters, np.intp(0), depth))
