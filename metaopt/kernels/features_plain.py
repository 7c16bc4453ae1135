"""The plain definition of the per-parameter MLP's features and network, for one matrix of weights.

The features are those of small_fc_lopt (Metz et al. 2022). Gradients are first measured in units of their matrix's
running root mean square, so that the small constants which guard roots do not tie a rule to the scale of a loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor

OF_WEIGHTS, OF_LINES = 16, 12  # Features that differ from weight to weight, and those of a whole row or column.
WEIGHT, MOMENTUM = 1, 2  # The feature θ, and the first of the three that are averages of the gradient.
SIGNED = 0, 1, 2, 3, 4, 6, 7, 8, 10, 11, 12, 13, 14, 15  # The features whose signs flip with those of θ and g.
GUARD, NORM_GUARD = 1e-6, 1e-5
NO_GRADIENT = 1e-24  # Below this mean square, the derivative of its inverse root overflows float32.
STILL = 1e-10  # Of the recent mean square of gradients, over that of the long run.


class Matrix(NamedTuple):
    """All tensors begin with the axis of rows in the sense of `Rule`, called B here."""

    params: Tensor  # [B, R, C]
    grad: Tensor  # [B, R, C]
    moments: Tensor  # [B, 4, R, C]: three averages of g, and one of g², before this step.
    lines: Tensor  # [B, 3, R + C]: Adafactor's averages of g² over each row and column, likewise.
    rates: Tensor  # [B, 7]: one minus the decays of both.


class Network(NamedTuple):
    """Two ReLU layers and a linear one. Each is [B, outputs, inputs + 1], with the bias last."""

    first: Tensor
    second: Tensor
    head: Tensor


class Lines(NamedTuple):
    new: Tensor  # As `Matrix.lines`, after this step.
    unit: Tensor  # [B]: one over the running root mean square.
    by_row: Tensor  # [B, 6, R]: the averages in that unit, then their inverse roots.
    by_column: Tensor  # [B, 6, C]. The products of both roots are Adafactor's step.
    recent: Tensor  # [B, 2]: the means of the two faster averages, in that unit.

    @property
    def moving(self) -> Tensor:
        """[B, 1, 1]: 0 if the matrix has had no gradient of late, and else 1."""
        return (self.recent[:, :1, None] > STILL).to(self.recent.dtype)


class Stepped(NamedTuple):
    outputs: Tensor  # [B, R, C]: the network's d, or d·exp(a) if it has two. They are 0 unless the matrix is `moving`.
    moments: Tensor
    lines: Tensor
    mean_squares: Tensor  # [B, OF_WEIGHTS]: of those features, before they are normalised.
    recent: Tensor  # As in `Lines`.


def measure(matrix: Matrix) -> Lines:
    squares = matrix.grad.square()
    new = matrix.lines.lerp(torch.cat([squares.mean(2), squares.mean(1)], 1)[:, None], matrix.rates[:, 4:, None])
    mean_square = new[:, -1].mean(1)
    mean_square = mean_square.where(mean_square > NO_GRADIENT, 1)
    averages = (new / mean_square[:, None, None]).split(list(squares.shape[1:]), 2)
    by_row, by_column = (torch.cat([x, (x + GUARD).rsqrt()], 1) for x in averages)
    return Lines(new, mean_square.rsqrt(), by_row, by_column, by_row[:, :2].mean(2))


def normaliser(mean_squares: Tensor) -> Tensor:
    return (mean_squares + NORM_GUARD).rsqrt()


def step(matrix: Matrix, network: Network) -> Stepped:
    lines = measure(matrix)
    g, unit = matrix.grad[:, None], lines.unit[:, None, None, None]
    moments = matrix.moments.lerp(torch.cat([g, g, g, g * g], 1), matrix.rates[:, :4, None, None])
    g, m, v = g * unit, moments[:, :3] * unit, moments[:, 3:] * unit * unit
    by_row, by_column = torch.broadcast_tensors(lines.by_row[:, :, :, None], lines.by_column[:, :, None])
    adam, adafactor = (v + GUARD).rsqrt(), by_row[:, 3:] * by_column[:, 3:]
    features = [g, matrix.params[:, None], m, v, m * adam, adam, g * adafactor, m * adafactor, by_row, by_column]
    x = torch.cat(features, 1).flatten(2)
    mean_squares = x.square().mean(2)
    x = x * normaliser(mean_squares)[:, :, None]
    for layer in network:
        x = torch.baddbmm(layer[:, :, -1:], layer[:, :, :-1], x)
        x = x * lines.moving if layer is network.head else x.relu()
    outputs = (x[:, 0] * x[:, 1].exp() if x.shape[1] > 1 else x[:, 0]).view(matrix.grad.shape)
    return Stepped(outputs, moments, lines.new, mean_squares[:, :OF_WEIGHTS], lines.recent)
