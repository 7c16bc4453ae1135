"""The four-block convolutional network of the few-shot literature."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from metaopt.arguments import Count, Decay, Positive, Share, checked
from metaopt.errors import UserError
from metaopt.kernels.conv_block import RowsBlock
from metaopt.optimizees.as_built import finish
from metaopt.optimizees.rows import image_shape

BLOCKS = ("block1", "block2", "block3", "block4")
SHRINKAGE = 2 ** len(BLOCKS)


@contextmanager
def _casting_by_hand(device: str, precision: torch.dtype) -> Iterator[torch.dtype]:
    """Suspends autocast, so that statistics and logits keep their precision, and yields the type it asks for."""
    if precision == torch.float32 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        lowered = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            yield lowered
    else:
        yield precision


class Features(nn.Module):
    """Turns maps [..., channels, height, width] into vectors, optionally of a fixed length."""

    def __init__(self, average: bool, length: float | None) -> None:
        super().__init__()
        self.average, self.length = average, length

    def forward(self, maps: Tensor) -> Tensor:
        features = maps.mean((-2, -1)) if self.average else maps.flatten(-3)
        return features if self.length is None else self.length * functional.normalize(features, dim=-1)


class Conv4(nn.Sequential):
    """Four blocks of 3×3 convolution, batch norm, ReLU, 2×2 max-pooling and dropout, then a linear head.

    `downsample="stride"` is MAML's Omniglot network: stride-2 convolutions, no pooling, and a spatial mean at the end.
    `feature_norm` rescales each feature vector to that length before the head.
    """

    @checked
    def __init__(
        self,
        input_shape: tuple[Count, ...],
        outputs: Count,
        filters: Count = 32,
        downsample: Literal["pool", "stride"] = "pool",
        momentum: Share = 0.1,
        eps: Positive = 1e-3,
        dropout: Decay = 0.0,
        feature_norm: Positive | None = None,
    ) -> None:
        channels, height, width = image_shape(self, input_shape)
        pool = downsample == "pool"
        if pool and min(height, width) < SHRINKAGE:
            raise UserError(
                f"Images of {height}×{width} are too small for Conv4's four poolings. "
                f"Use images of at least {SHRINKAGE}×{SHRINKAGE}, or set downsample=stride."
            )
        super().__init__()
        self.pool, self.momentum, self.eps, self.dropout = pool, momentum, eps, dropout
        for name in BLOCKS:
            layers = OrderedDict[str, nn.Module](
                conv=nn.Conv2d(channels, filters, 3, stride=1 if pool else 2, padding=1),
                norm=nn.BatchNorm2d(filters, eps, momentum),
                relu=nn.ReLU(),
                pool=nn.MaxPool2d(2) if pool else nn.Identity(),
                dropout=nn.Dropout(dropout) if dropout else nn.Identity(),
            )
            self.add_module(name, nn.Sequential(layers))
            channels = filters
        self.flatten = Features(average=not pool, length=feature_norm)
        self.head = nn.Linear(filters * (height // SHRINKAGE) * (width // SHRINKAGE) if pool else filters, outputs)
        finish(self)

    def forward_rows(
        self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Tensor, train: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run many copies of the network at once, purely, and return their logits [rows, B, outputs] and buffers.

        Weights and running statistics have a leading axis of rows. Inputs are [problems, B, channels, height, width],
        take no gradient, and are each shared by rows / problems consecutive rows. Weights without a head give the
        features instead of logits. Under autocast the maps are of lower precision, and the results are not.
        """
        rows, precision = len(weights["block1.conv.weight"]), weights["block1.conv.weight"].dtype
        maps, buffers = inputs, dict(buffers)
        with _casting_by_hand(inputs.device.type, precision) as dtype:
            for name in BLOCKS:
                mean, variance = f"{name}.norm.running_mean", f"{name}.norm.running_var"
                block = RowsBlock(
                    filters=weights[f"{name}.conv.weight"],
                    bias=weights[f"{name}.conv.bias"],
                    gain=weights[f"{name}.norm.weight"],
                    offset=weights[f"{name}.norm.bias"],
                    running_mean=buffers[mean],
                    running_var=buffers[variance],
                    pool=self.pool,
                    train=train,
                    momentum=self.momentum,
                    eps=self.eps,
                    dtype=dtype,
                )
                maps = block.on_images(maps) if name == BLOCKS[0] else block.on_maps(maps)
                maps = functional.dropout(maps, self.dropout, train) if self.dropout else maps
                buffers[mean], buffers[variance] = block.running_mean, block.running_var
            features = self.flatten(maps.to(precision).unflatten(1, (rows, -1)).transpose(0, 1))
            if "head.weight" not in weights:
                return features, buffers
            return torch.baddbmm(weights["head.bias"][:, None], features, weights["head.weight"].mT), buffers
