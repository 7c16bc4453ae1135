"""The per-parameter MLP's step on a fused kernel, where one applies.

A kernel makes two passes and stores no feature. The first updates the moments and sums each feature's squares. The
normalisers are then folded into the first layer, and the features of whole rows and columns into its bias. The second
pass computes the other features again and runs the network.
"""

from functools import cache, partial
from itertools import pairwise
from types import ModuleType

import torch
from torch.utils._pytree import tree_map

from metaopt.kernels import features_plain
from metaopt.kernels.backend import check_close, cpu_kernel, fusing, trusted
from metaopt.kernels.features_plain import OF_LINES, OF_WEIGHTS, Matrix, Network, Stepped


def step(matrix: Matrix, network: Network, in_place: bool = False) -> Stepped:
    """As `features_plain.step`. With `in_place`, the old moments may be overwritten."""
    differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in (*matrix, *network))
    fusable = fusing() and matrix.grad.dtype == torch.float32 and not differentiable
    kernel = _kernel_for(matrix.grad.device, network.first.shape[1], network.head.shape[1]) if fusable else None
    if kernel is None:
        return features_plain.step(matrix, network)
    return kernel.step(matrix, network, in_place)


@cache
def _kernel_for(device: torch.device, width: int, outputs: int) -> ModuleType | None:
    if device.type == "cpu":
        return cpu_kernel("features")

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
    matrix = Matrix(draw(grad.shape), grad, moments, draw(2, 3, rows + columns).sigmoid(), draw(2, 7).sigmoid())
    sizes = pairwise([OF_WEIGHTS + OF_LINES, width, width, outputs])
    network = Network(*(draw(2, units, inputs + 1) / inputs**0.5 for inputs, units in sizes))
    expected = features_plain.step(matrix, network)
    for in_place in False, True:
        sent_matrix, sent_network = tree_map(lambda x: x.to(device, torch.float32), (matrix, network))
        check_close(kernel.step(sent_matrix, sent_network, in_place), expected)
