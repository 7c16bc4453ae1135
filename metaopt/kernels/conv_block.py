"""Convolution → batch norm → ReLU → downsampling, for many rows of weights at once.

The rows lie side by side as groups of channels: a map is [images, rows·channels, height, width], channels last.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from metaopt.kernels.backend import fusing
from metaopt.kernels.conv import convolve
from metaopt.kernels.conv_cpu import MOST_CHANNELS
from metaopt.kernels.conv_pool import summarise
from metaopt.kernels.conv_stem import Stem
from metaopt.kernels.simd import LANES


@dataclass
class RowsBlock:
    """One pass through a block. Each tensor has a leading axis of rows; training replaces the running statistics."""

    filters: Tensor
    bias: Tensor
    gain: Tensor
    offset: Tensor
    running_mean: Tensor
    running_var: Tensor
    pool: bool
    train: bool
    momentum: float
    eps: float
    dtype: torch.dtype  # Of the maps.

    def on_images(self, images: Tensor) -> Tensor:
        """Images are [problems, B, channels, height, width], and consecutive rows share a problem."""
        problems, batch, channels, height, width = images.shape
        if self._fused() and self.pool and channels <= MOST_CHANNELS:
            stem = Stem(images.permute(0, 1, 3, 4, 2))
            filters = self.filters.permute(0, 1, 3, 4, 2).flatten(2)
            scale, shift = self._normaliser(stem.moments(filters) if self.train else None, batch * height * width)
            return stem(filters * scale[..., None], shift, self.dtype).permute(0, 3, 1, 2)
        maps = images.permute(1, 3, 4, 0, 2).reshape(batch, height, width, problems * channels)
        return self.on_maps(maps.permute(0, 3, 1, 2).to(self.dtype))

    def on_maps(self, maps: Tensor) -> Tensor:
        maps = convolve(maps, self.filters.flatten(0, 1), stride=1 if self.pool else 2).permute(0, 2, 3, 1)
        count, moments = maps.shape[:3].numel(), None
        fused = self._fused()
        if fused:
            maps, moments = summarise(maps, self.gain.detach().sign().flatten(), self.pool)
        elif self.train:
            maps = maps.to(self.gain.dtype)
            mean = maps.mean((0, 1, 2))
            moments = mean, (maps - mean).square().mean((0, 1, 2))
        scale, shift = self._normaliser(moments if self.train else None, count)
        maps = torch.addcmul(shift.flatten(), maps, scale.flatten()).to(self.dtype).relu_().permute(0, 3, 1, 2)
        return functional.max_pool2d(maps, 2) if self.pool and not fused else maps

    def _fused(self) -> bool:
        vectors = self.gain.is_cpu and self.gain.dtype == torch.float32 and self.gain.shape[1] % LANES == 0
        return fusing() and vectors and self.dtype in (torch.float32, torch.bfloat16)

    def _normaliser(self, moments: tuple[Tensor, Tensor] | None, count: int) -> tuple[Tensor, Tensor]:
        """The scale and shift that batch norm applies to the convolution without its bias."""
        if moments is None:
            centre, variance = self.running_mean - self.bias, self.running_var
        else:
            mean, variance = (moment.view_as(self.gain) for moment in moments)
            with torch.no_grad():
                self.running_mean = self.running_mean.lerp(mean + self.bias, self.momentum)
                self.running_var = self.running_var.lerp(variance * (count / max(count - 1, 1)), self.momentum)
            centre = mean.add(self.bias, alpha=0)  # The bias cancels: its gradient is zero, but it has one.
        scale = self.gain * (variance + self.eps).rsqrt()
        return scale, torch.addcmul(self.offset, centre, scale, value=-1)
