"""The per-parameter MLP's step on a fused kernel, where one applies.

A kernel makes two passes and stores no feature. The first updates the moments and sums each feature's squares. The
normalisers are then folded into the first layer, and the features of whole rows and columns into its bias. The second
pass computes the other features again and runs the network.
"""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from metaopt.kernels import features_plain
from metaopt.kernels.backend import fusing
from metaopt.kernels.features_plain import OF_LINES, OF_WEIGHTS, Matrix, Network, normaliser, of_lines


def step(matrix: Matrix, network: Network, in_place: bool = False) -> tuple[Tensor, Tensor]:
    """As `features_plain.step`. With `in_place`, the old moments may be overwritten."""
    differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in (*matrix, *network))
    kernel = _kernel_for(matrix.grad.device) if fusing() and matrix.grad.dtype == torch.float32 else None
    if differentiable or kernel is None:
        return features_plain.step(matrix, network)
    return fused_step(kernel, matrix, network, in_place)


@cache
def _kernel_for(device: torch.device) -> ModuleType | None:
    if device.type == "cpu":
        from metaopt.kernels import features_cpu  # numba and Triton are slow to import.

        return features_cpu
    if device.type == "cuda":
        from metaopt.kernels import features_gpu

        return features_gpu
    return None


def fused_step(kernel: ModuleType, matrix: Matrix, network: Network, in_place: bool = False) -> tuple[Tensor, Tensor]:
    by_row, by_column = of_lines(matrix)
    params, grad, old, rates, unit = (x.contiguous() for x in matrix[:5])
    moments = old if in_place else torch.empty_like(old)
    sources = params, grad, moments, unit, by_row, by_column
    squares = kernel.update(sources, old, rates) / grad[0].numel()
    scales = normaliser(torch.cat([squares, by_row.square().mean(2), by_column.square().mean(2)], 1))
    first, bias = network.first[:, :, :-1] * scales[:, None], network.first[:, :, -1:]
    first, from_row, from_column = first.split([OF_WEIGHTS, OF_LINES // 2, OF_LINES // 2], 2)
    biases = torch.baddbmm(bias, from_row, by_row), torch.bmm(from_column, by_column)
    layers = first.contiguous(), network.second.contiguous(), network.head.contiguous()
    return kernel.outputs(sources, biases, layers), moments
