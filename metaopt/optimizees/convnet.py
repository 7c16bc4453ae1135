"""The CIFAR-10 network of Andrychowicz et al. 2016."""

import math

from torch import Tensor, nn
from torch.nn import functional

from metaopt.arguments import Count, Positive, checked
from metaopt.optimizees.as_built import finish
from metaopt.optimizees.rows import Rows, as_maps, image_shape

_BLOCKS = 1, 2, 3


def _pooled(maps: Tensor) -> Tensor:
    """Pooling before the ReLU gives the same, for a quarter of the work."""
    return functional.max_pool2d(maps, 2, ceil_mode=True).relu()


class ConvNet(nn.Module):
    """Three blocks of 5×5 convolution, batch norm, ReLU and 2×2 max-pooling, a hidden layer with batch norm, a head.

    Batch norm has an offset, and its gain is frozen at 1. Weights start from N(0, init_std²), or else as torch's do.
    """

    @checked
    def __init__(
        self,
        input_shape: tuple[Count, ...],
        outputs: Count,
        filters: Count = 16,
        width: Count = 32,
        init_std: Positive | None = 0.01,
    ) -> None:
        super().__init__()
        channels, *sides = image_shape(self, input_shape)
        for block in _BLOCKS:
            self.add_module(f"conv{block}", nn.Conv2d(channels if block == 1 else filters, filters, 5, padding=2))
            self.add_module(f"norm{block}", nn.BatchNorm2d(filters))
        self.hidden = nn.Linear(filters * math.prod(math.ceil(side / 2 ** len(_BLOCKS)) for side in sides), width)
        self.norm4 = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, outputs)
        for name, weight in self.named_parameters():
            weight.requires_grad_(not (name.startswith("norm") and name.endswith("weight")))
        finish(self, init_std)

    def forward(self, inputs: Tensor) -> Tensor:
        maps = inputs
        for block in _BLOCKS:
            maps = _pooled(self.get_submodule(f"norm{block}")(self.get_submodule(f"conv{block}")(maps)))
        return self.head(self.norm4(self.hidden(maps.flatten(1))).relu())

    def forward_rows(
        self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, train: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """See `Optimizee`."""
        rows, maps = Rows(self, weights, buffers, train), as_maps(inputs)
        for block in _BLOCKS:
            maps = _pooled(rows.batch_norm(f"norm{block}", rows.conv(f"conv{block}", maps)))
        hidden = rows.linear("hidden", rows.vectors(maps)).transpose(0, 1).flatten(1)
        return rows.head(rows.vectors(rows.batch_norm("norm4", hidden).relu()))
