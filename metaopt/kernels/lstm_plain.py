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
        parts = weights.split([rows * columns for rows, columns in self.matrix_shapes])
        return [part.view(shape) for part, shape in zip(parts, self.matrix_shapes, strict=True)]


def step(weights: Tensor, shape: StackShape, inputs: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Maps inputs [inputs, rows, P] and a state [rows, P, state_size] to outputs [outputs, rows, P] and a state."""
    *layers, head = shape.matrices(weights)
    old, new, x = hidden.split(shape.width, -1), [], inputs.movedim(0, -1)
    for matrix, h, c in zip(layers, old[::2], old[1::2], strict=True):
        i, f, g, o = linear(torch.cat([x, h], -1), matrix[:, :-1], matrix[:, -1]).chunk(4, -1)
        cell = f.sigmoid() * c + i.sigmoid() * g.tanh()
        x = o.sigmoid() * cell.tanh()
        new += [x, cell]
    return linear(x, head[:, :-1], head[:, -1]).movedim(-1, 0), torch.cat(new, -1)
