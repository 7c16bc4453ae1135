"""The residual network for small images (He et al. 2016)."""

from torch import Tensor, nn

from metaopt.arguments import Count, checked
from metaopt.errors import UserError
from metaopt.optimizees.as_built import finish
from metaopt.optimizees.rows import Rows, as_maps, image_shape


class _Unit(nn.Module):
    def __init__(self, channels: int, filters: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(filters)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(self.conv(maps))


class _Block(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.first, self.second = _Unit(channels, filters, 3, stride), _Unit(filters, filters, 3)
        self.shortcut = _Unit(channels, filters, 1, stride) if stride > 1 else None

    def forward(self, maps: Tensor) -> Tensor:
        return (self.second(self.first(maps).relu()) + (self.shortcut(maps) if self.shortcut else maps)).relu()


class ResNet(nn.Module):
    """`depth` = 6n + 2 layers: a convolution, three stages of n blocks, a spatial mean and a linear head.

    The first stage has `width` channels. Each later one halves the image and doubles them.
    """

    @checked
    def __init__(self, input_shape: tuple[Count, ...], outputs: Count, depth: Count = 14, width: Count = 8) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise UserError(f"A ResNet cannot have {depth} layers. Set optimizee.depth to 8, 14, 20, 26 or so on.")
        self.stem = _Unit(image_shape(self, input_shape)[0], width, 3)
        widths = [width * 2**stage for stage in range(3) for _ in range(depth // 6)]
        self.blocks = nn.Sequential(*map(_Block, [width, *widths], widths))
        self.head = nn.Linear(widths[-1], outputs)
        finish(self)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(inputs).relu()).mean((2, 3)))

    def forward_rows(
        self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, train: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """See `Optimizee`."""
        rows = Rows(self, weights, buffers, train)

        def unit(name: str, maps: Tensor) -> Tensor:
            return rows.batch_norm(f"{name}.norm", rows.conv(f"{name}.conv", maps))

        maps = unit("stem", as_maps(inputs)).relu()
        for index, block in enumerate(self.blocks):
            shortcut = unit(f"blocks.{index}.shortcut", maps) if block.shortcut else maps
            maps = (unit(f"blocks.{index}.second", unit(f"blocks.{index}.first", maps).relu()) + shortcut).relu()
        # With channels last here, the gradient has the maps' layout in memory, and every backward kernel is fast.
        return rows.head(rows.vectors(maps.movedim(1, -1).mean((1, 2))))
