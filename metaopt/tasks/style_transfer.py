"""Neural art (Gatys et al. 2015): the pixels of a picture are what is optimized."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from metaopt import files
from metaopt.arguments import Count, NonNegative, Split, checked
from metaopt.data.photographs import load_photographs
from metaopt.data.styles import load_style
from metaopt.data.vgg import load_vgg
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.kernels.allocator import keep_large_blocks
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.optimizee import Buffers
from metaopt.optimizees.rows import for_rows
from metaopt.tasks.base import Batch, Problems, Task

_CONTENT_LAYER = "conv3_1"
_STYLE_LAYERS = "conv1_1", "conv2_1", "conv3_1", "conv4_1"
_AFTER_POOLING = _STYLE_LAYERS[1:]
_COLOUR_MEAN, _COLOUR_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.
_ACTIVATIONS_A_PIXEL = 512
_SMALLEST, _USUAL_SIZE = 8, 64


def _gram(maps: Tensor) -> Tensor:
    features = maps.flatten(2)
    return features @ features.mT / features.shape[2]


def _relative_error(values: Tensor, targets: Tensor) -> Tensor:
    axes = tuple(range(1, values.ndim))
    return (values - targets).square().mean(axes) / targets.square().mean(axes).clamp(min=1e-12)


class StyleTransfer(Task):
    """f = α·content + β·style + γ·roughness, from grey noise. A problem is one content picture; all share the style.

    `content` compares VGG16's conv3_1 maps with the content picture's. `style` compares the Gram matrices of conv1_1 to
    conv4_1 with the style picture's, and averages. Each is a squared error over the square of its target. `roughness`
    is the mean squared difference of neighbouring pixels. θ is in VGG's input units, where a colour spans about 4.4.
    The weights are those at 64×64. They grow with the area, so that a pixel's gradient keeps its scale.
    """

    validation_metric = "mean_loss"

    @checked
    def __init__(
        self,
        style: str | Path = "swirls",
        image_size: Count = 64,
        root: Path | None = None,
        content_weight: NonNegative = 10.0,
        style_weight: NonNegative = 30.0,
        roughness_weight: NonNegative = 1.0,
        data_dir: Path | None = None,
    ) -> None:
        if image_size < _SMALLEST:
            raise UserError(f"Pictures are pooled three times. Set task.image_size to {_SMALLEST} or more.")
        self.style = torch.tensor(load_style(style, image_size))
        splits = load_photographs(root and root.expanduser(), files.data_dir(data_dir), image_size)
        self.images = {name: torch.from_numpy(split.images) for name, split in splits.items()}
        self.vgg = load_vgg(files.data_dir(data_dir))
        self.factors = [x * (image_size / _USUAL_SIZE) ** 2 for x in (content_weight, style_weight, roughness_weight)]
        self.fingerprint = splits["train"].fingerprint
        self.layout = Layout({"image": (image_size, image_size, 3)})
        self.to("cpu")
        keep_large_blocks()

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        dtype = super().to(device, dtype).dtype
        self.style, self.images = self.style.to(device), {name: x.to(device) for name, x in self.images.items()}
        self.vgg = {
            name: (filters.to(device, dtype, memory_format=torch.channels_last), bias.to(device, dtype))
            for name, (filters, bias) in self.vgg.items()
        }
        self._mean, self._deviation = 255 * torch.tensor([_COLOUR_MEAN, _COLOUR_DEVIATION], dtype=dtype, device=device)
        maps = self._maps(self._standardized(self.style[None]), _STYLE_LAYERS[-1])
        self._grams = {name: _gram(maps[name]) for name in _STYLE_LAYERS}
        return self

    @property
    def rows_at_once(self) -> int:
        pixels = self.layout.size // 3
        return max(1, min(super().rows_at_once, self.room.activations // (pixels * _ACTIVATIONS_A_PIXEL)))

    def sample(self, draws: Draws, split: Split) -> Problems:
        pictures = self.images[split][draws.fork("content").integers(len(self.images[split]))]
        maps = self._maps(self._standardized(pictures), _CONTENT_LAYER)
        return Problems(draws, split, {"pictures": pictures, "content": maps[_CONTENT_LAYER]})

    def initial_params(self, draws: Draws) -> Tensor:
        return 0.1 * draws.normal(self.layout.size).to(self.dtype)

    def loss(self, params: Tensor, buffers: Buffers, batch: Batch) -> tuple[Tensor, Buffers]:
        images = self.layout.unflatten(params)["image"]
        maps = self._maps(images, _STYLE_LAYERS[-1])
        content = _relative_error(maps[_CONTENT_LAYER], for_rows(batch["content"], len(params)))
        style = torch.stack([_relative_error(_gram(maps[name]), gram) for name, gram in self._grams.items()]).mean(0)
        down, across = (images.diff(dim=axis).square().mean((1, 2, 3)) for axis in (1, 2))
        alpha, beta, gamma = self.factors
        return alpha * content + beta * style + gamma * (down + across) / 2, buffers

    def pictures(self, params: Tensor, problems: Problems) -> dict[str, Tensor]:
        images = self.layout.unflatten(params.detach())["image"]
        return {
            "content": for_rows(problems.data["pictures"], len(params)),
            "style": self.style.expand(len(params), -1, -1, -1),
            "result": (images * self._deviation + self._mean).nan_to_num().round().clamp(0, 255).byte(),
        }

    def _standardized(self, pictures: Tensor) -> Tensor:
        return (pictures - self._mean) / self._deviation

    def _maps(self, images: Tensor, last: str) -> dict[str, Tensor]:
        """After each layer's ReLU. Pooling averages, as Gatys et al. advise."""
        x, maps = images.contiguous().permute(0, 3, 1, 2), {}
        for name, (filters, bias) in self.vgg.items():
            x = functional.avg_pool2d(x, 2) if name in _AFTER_POOLING else x
            x = maps[name] = torch.conv2d(x, filters, bias, padding=1).relu_()
            if name == last:
                break
        return maps
