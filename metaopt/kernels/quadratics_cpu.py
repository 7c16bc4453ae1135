"""The loss ‖Wθ − y‖² and its gradient in one call. At small dimensions a library's products are all overhead."""

import numpy as np
import torch
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.simd import LANES, Array, Vector, inlined, load_some, splat, store_at, store_some


@inlined
def _combine(total: Vector, factors: Array, matrix: Array, first: int) -> Vector:
    """Adds Σ_k factors[k]·matrix[k], for a vector's worth of columns."""
    n = len(matrix)
    for k in range(n):
        total = total + factors[k] * load_some(matrix, k * n + first, n - first)
    return total


@simd.cached
def _rows(matrices: Array, targets: Array, params: Array, losses: Array, grads: Array) -> None:
    n, sharing = params.shape[1], len(params) // len(matrices)
    if matrices.shape[1:] != (n, n) or targets.size * n != matrices.size or len(params) % len(matrices):
        raise ValueError("The weights do not fit the matrices and targets.")
    transpose, residuals = simd.aligned((n, n)), simd.aligned((sharing, n + LANES))
    for problem in range(len(matrices)):
        matrix, top = matrices[problem], problem * sharing
        for i in range(n):
            for k in range(n):
                transpose[k, i] = matrix[i, k]
        for first in range(0, n, LANES):
            start = 0 - load_some(targets, problem * n + first, n - first)
            for row in range(sharing):
                store_at(residuals, row * (n + LANES) + first, _combine(start, params[top + row], transpose, first))
        for row in range(sharing):
            for first in range(0, n, LANES):
                store_some(
                    grads, (top + row) * n + first, n - first, 2 * _combine(splat(0), residuals[row], matrix, first)
                )
            total = np.float32(0)
            for k in range(n):
                total += residuals[row, k] * residuals[row, k]
            losses[top + row] = total


def derivative(matrices: Tensor, targets: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
    """For W [problems, n, n], y [problems, 1, n] and θ [rows, n]. Consecutive rows share a problem."""
    w, y, theta = matrices.contiguous().numpy(), targets.contiguous().numpy(), params.contiguous().numpy()
    losses, grads = np.empty(len(theta), np.float32), np.empty(theta.shape, np.float32)
    _rows(w, y, theta, losses, grads)
    return torch.from_numpy(losses), torch.from_numpy(grads)
