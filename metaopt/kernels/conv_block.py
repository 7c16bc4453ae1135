"""Convolution → batch norm → ReLU → downsampling, for many rows of weights at once.

The rows lie side by side as groups of channels: a map is [images, rows·channels, height, width], channels last.
The convolution leaves out its bias, which only moves the mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from metaopt.kernels import conv_norm
from metaopt.kernels.backend import fusing
from metaopt.kernels.conv import convolve
from metaopt.kernels.conv_norm import Moments
from metaopt.kernels.conv_stem import Stem
from metaopt.kernels.conv_stem_cpu import MOST_CHANNELS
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
            moments = stem.moments(filters) if self.train else self._running()
            if self.train:
                self._track(moments, batch * height * width)
            scale, shift = self._folded(moments)
            return stem(filters * scale[..., None], shift, self.dtype).permute(0, 3, 1, 2)
        maps = images.permute(1, 3, 4, 0, 2).reshape(batch, height, width, problems * channels)
        return self.on_maps(maps.permute(0, 3, 1, 2).to(self.dtype))

    def on_maps(self, maps: Tensor) -> Tensor:
        maps = convolve(maps, self.filters.flatten(0, 1), stride=1 if self.pool else 2)
        finish = conv_norm.fused if self._fused() else conv_norm.plain
        if not self.train:
            return finish(maps, *self._folded(self._running()), self.pool, None)[0]
        out, mean, variance = finish(maps, self.gain, self.offset, self.pool, self.eps)
        self._track((mean, variance), maps.numel() // maps.shape[1])
        return out

    def _fused(self) -> bool:
        vectors = self.gain.is_cpu and self.gain.dtype == torch.float32 and self.gain.shape[1] % LANES == 0
        return fusing() and vectors and self.dtype in (torch.float32, torch.bfloat16)

    def _folded(self, moments: Moments) -> tuple[Tensor, Tensor]:
        return conv_norm.folded(self.gain, self.offset, moments, self.eps)

    def _running(self) -> Moments:
        return self.running_mean - self.bias, self.running_var

    @torch.no_grad()
    def _track(self, moments: Moments, count: int) -> None:
        self.running_mean = self.running_mean.lerp(moments[0] + self.bias, self.momentum)
        self.running_var = self.running_var.lerp(moments[1] * (count / max(count - 1, 1)), self.momentum)
