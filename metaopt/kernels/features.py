"""The per-parameter MLP's step on a fused kernel, where one applies.

A kernel makes two passes and stores no feature. The first updates the moments and sums each feature's squares. The
normalisers are then folded into the first layer, and the features of whole rows and columns into its bias. The second
pass computes the other features again and runs the network.
"""

from functools import cache, partial
from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from metaopt.kernels import features_plain
from metaopt.kernels.backend import check_close, fusing, trusted
from metaopt.kernels.features_plain import OF_LINES, OF_WEIGHTS, Matrix, Network, normaliser, of_lines


def step(matrix: Matrix, network: Network, in_place: bool = False) -> tuple[Tensor, Tensor]:
    """As `features_plain.step`. With `in_place`, the old moments may be overwritten."""
    differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in (*matrix, *network))
    fusable = fusing() and matrix.grad.dtype == torch.float32 and not differentiable
    kernel = _kernel_for(matrix.grad.device, network.first.shape[1], network.head.shape[1]) if fusable else None
    if kernel is None:
        return features_plain.step(matrix, network)
    return fused_step(kernel, matrix, network, in_place)


@cache
def _kernel_for(device: torch.device, width: int, outputs: int) -> ModuleType | None:
    if device.type == "cpu":
        from metaopt.kernels import features_cpu  # numba and Triton are slow to import.

        return features_cpu

    def checked() -> ModuleType:
        from metaopt.kernels import features_gpu

        check(features_gpu, device, width, outputs)
        return features_gpu

    return trusted("The per-parameter MLP", checked) if device.type == "cuda" else None


def check(kernel: ModuleType, device: torch.device, width: int, outputs: int, rows: int = 7, columns: int = 65) -> None:
    """Raises unless a step agrees with the plain definition, in float64 on the CPU."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    moments, grad = draw(2, 4, rows, columns), draw(2, rows, columns)
    moments[:, 3].square_()
    grad[:, :, 1::5], moments[..., 1::5] = 0, 0  # Inputs that are always zero.
    positive = (draw(2, *shape).sigmoid() for shape in [(4,), (), (3, rows), (3, columns)])
    matrix = Matrix(draw(grad.shape), grad, moments, *positive)
    sizes = pairwise([OF_WEIGHTS + OF_LINES, width, width, outputs])
    network = Network(*(draw(2, units, inputs + 1) / inputs**0.5 for inputs, units in sizes))
    expected = features_plain.step(matrix, network)
    for in_place in False, True:
        sent_matrix, sent_network = tree_map(lambda x: x.to(device, torch.float32), (matrix, network))
        check_close(fused_step(kernel, sent_matrix, sent_network, in_place), expected)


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
