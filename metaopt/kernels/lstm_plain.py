"""The plain definition of a stack of LSTM layers under a linear head, applied to every coordinate."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear


class StackShape(NamedTuple):
    """The sizes of a stack, whose weights are one vector: each layer's matrix, then the head's.

    A layer's rows are its input, forget, candidate and output gates, as in `nn.LSTMCell`. Its columns are the input,
    the previous output and a bias. A coordinate's state is each layer's output, then its cell.
    """

    inputs: int
    width: int
    layers: int
    outputs: int

    @property
    def state_size(self) -> int:
        return 2 * self.layers * self.width

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        fan_ins = [self.inputs] + [self.width] * (self.layers - 1)
        return [(4 * self.width, fan_in + self.width + 1) for fan_in in fan_ins] + [(self.outputs, self.width + 1)]

    def matrices(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split([rows * columns for rows, columns in self.matrix_shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.matrix_shapes, strict=True)]


def _affine(matrix: Tensor, x: Tensor) -> Tensor:
    """The last column is the bias. There is one matrix for all rows of x, or one for each."""
    if matrix.ndim == 2:
        return linear(x, matrix[:, :-1], matrix[:, -1])
    return torch.baddbmm(matrix[:, None, :, -1], x, matrix[..., :-1].mT)


def step(
    weights: Tensor, shape: StackShape, inputs: Tensor, hidden: Tensor, averaged: int = 0
) -> tuple[Tensor, Tensor]:
    """Maps inputs [inputs, rows, P] and a state [rows, P, state_size] to outputs [outputs, rows, P] and a state.

    `weights` are [W], or [rows, W]. Each layer's first `averaged` units put out their mean over a row's coordinates.
    """
    *layers, head = shape.matrices(weights)
    old, new, x = hidden.split(shape.width, -1), [], inputs.movedim(0, -1)
    for matrix, h, c in zip(layers, old[::2], old[1::2], strict=True):
        i, f, g, o = _affine(matrix, torch.cat([x, h], -1)).chunk(4, -1)
        cell = f.sigmoid() * c + i.sigmoid() * g.tanh()
        x = o.sigmoid() * cell.tanh()
        if averaged:
            shared, own = x.tensor_split([averaged], -1)
            x = torch.cat([shared.mean(1, keepdim=True).expand_as(shared), own], -1)
        new += [x, cell]
    return _affine(head, x).movedim(-1, 0), torch.cat(new, -1)
