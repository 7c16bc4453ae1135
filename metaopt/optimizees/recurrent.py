"""A recurrent network that reads an image from top to bottom."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from metaopt.arguments import Count, checked
from metaopt.optimizees.as_built import finish
from metaopt.optimizees.rows import Rows, for_rows, image_shape

_MOST_STEPS = 28


class Recurrent(nn.Module):
    """A GRU of `width` units, and a linear head on its last state.

    Each step reads one line of pixels, or several if the image has more than 28.
    """

    @checked
    def __init__(self, input_shape: tuple[Count, ...], outputs: Count, width: Count = 64) -> None:
        super().__init__()
        channels, height, columns = image_shape(self, input_shape)
        self.lines = math.ceil(height / _MOST_STEPS)
        self.gru = nn.GRU(self.lines * channels * columns, width, batch_first=True)
        self.head = nn.Linear(width, outputs)
        finish(self)

    def _sequences(self, images: Tensor) -> Tensor:
        """From [..., channels, height, width] to [..., steps, features]."""
        lines = images.transpose(-3, -2).flatten(-2)
        lines = functional.pad(lines, (0, 0, -lines.shape[-2] % self.lines, 0))
        return lines.unflatten(-2, (-1, self.lines)).flatten(-2)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.gru(self._sequences(inputs))[0][:, -1])

    def forward_rows(
        self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, train: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """See `Optimizee`."""
        rows, width = Rows(self, weights, buffers, train), self.gru.hidden_size
        sequences = for_rows(self._sequences(inputs).transpose(1, 2).contiguous(), rows.count)
        driven = torch.baddbmm(
            weights["gru.bias_ih_l0"][:, None], sequences.flatten(1, 2), weights["gru.weight_ih_l0"].mT
        )
        steps = (part.unbind(1) for part in driven.unflatten(1, sequences.shape[1:3]).split(2 * width, 3))
        state = driven.new_zeros(rows.count, inputs.shape[1], width)
        bias = weights["gru.bias_hh_l0"][:, None].expand(-1, inputs.shape[1], -1)
        weight = weights["gru.weight_hh_l0"].mT
        for gates, new in zip(*steps, strict=True):
            own_gates, own_new = torch.baddbmm(bias, state, weight).split(2 * width, 2)
            reset, keep = (gates + own_gates).sigmoid().chunk(2, 2)
            state = torch.addcmul(new, reset, own_new).tanh().lerp(state, keep)
        return rows.head(state)
