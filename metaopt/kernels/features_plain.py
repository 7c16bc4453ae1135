"""The plain definition of the per-parameter MLP's features and network, for one matrix of weights.

The features are those of small_fc_lopt (Metz et al. 2022). Gradients are first measured in units of their matrix's
running root mean square, so that the small constants which guard roots do not tie a rule to the scale of a loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor

OF_WEIGHTS, OF_LINES = 16, 12  # Features that differ from weight to weight, and those of a whole row or column.
MOMENTUM = 2  # The first of the three features that are averages of the gradient.
SIGNED = 0, 1, 2, 3, 4, 6, 7, 8, 10, 11, 12, 13, 14, 15  # The features whose signs flip with those of θ and g.
GUARD, NORM_GUARD = 1e-6, 1e-5


class Matrix(NamedTuple):
    """All tensors begin with the axis of rows in the sense of `Rule`, called B here."""

    params: Tensor  # [B, R, C]
    grad: Tensor  # [B, R, C]
    moments: Tensor  # [B, 4, R, C]: three averages of g, and one of g², before this step.
    rates: Tensor  # [B, 4]: one minus their decays.
    unit: Tensor  # [B]: one over the running root mean square.
    by_row: Tensor  # [B, 3, R]: Adafactor's averages of g², after this step, in that unit.
    by_column: Tensor  # [B, 3, C]


class Network(NamedTuple):
    """Two ReLU layers and a linear one. Each is [B, outputs, inputs + 1], with the bias last."""

    first: Tensor
    second: Tensor
    head: Tensor


def of_lines(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Features [B, 6, R] and [B, 6, C]: the averages, then their inverse roots, whose products are Adafactor's step."""
    by_row, by_column = (torch.cat([x, (x + GUARD).rsqrt()], 1) for x in (matrix.by_row, matrix.by_column))
    return by_row, by_column


def normaliser(mean_squares: Tensor) -> Tensor:
    return (mean_squares + NORM_GUARD).rsqrt()


def step(matrix: Matrix, network: Network) -> tuple[Tensor, Tensor]:
    """The network's outputs [B, outputs, R, C], and the new moments."""
    g, unit = matrix.grad[:, None], matrix.unit[:, None, None, None]
    moments = matrix.moments.lerp(torch.cat([g, g, g, g * g], 1), matrix.rates[:, :, None, None])
    g, m, v = g * unit, moments[:, :3] * unit, moments[:, 3:] * unit * unit
    by_row, by_column = of_lines(matrix)
    by_row, by_column = torch.broadcast_tensors(by_row[:, :, :, None], by_column[:, :, None])
    adam, adafactor = (v + GUARD).rsqrt(), by_row[:, 3:] * by_column[:, 3:]
    features = [g, matrix.params[:, None], m, v, m * adam, adam, g * adafactor, m * adafactor, by_row, by_column]
    x = torch.cat(features, 1).flatten(2)
    x = x * normaliser(x.square().mean(2, keepdim=True))
    for layer in network:
        x = torch.baddbmm(layer[:, :, -1:], layer[:, :, :-1], x)
        x = x if layer is network.head else x.relu()
    return x.unflatten(2, matrix.grad.shape[1:]), moments
