"""Pictures whose style is copied: a user's file, or one of two that are drawn here."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from metaopt.data.images import ImageFormat
from metaopt.data.sources import Source
from metaopt.draws import Draws
from metaopt.errors import UserError

_SIDE = 256


def _swirls(points: Tensor, draws: Draws) -> Tensor:
    """Bands of blue and yellow along the contours of a few hills and hollows."""
    centres = draws.fork("centres").uniform(7, 2)[0]
    heights = (-(points[:, None] - centres).square().sum(2) / 0.04).exp() @ torch.arange(7).mul(math.pi).cos()
    palette = torch.tensor([[14, 24, 82], [36, 84, 176], [128, 184, 226], [250, 214, 70], [44, 96, 168]])
    return palette[(9 * heights + 22 * points[:, 1]).floor().long() % len(palette)]


def _mosaic(points: Tensor, draws: Draws) -> Tensor:
    """Panes of warm colours, with dark lines between them."""
    distances, panes = (points[:, None] - draws.fork("centres").uniform(60, 2)[0]).norm(dim=2).topk(2, largest=False)
    palette = torch.tensor([[214, 48, 38], [246, 146, 34], [252, 224, 128], [40, 148, 122], [242, 236, 220]])
    return torch.where(distances.diff() < 0.016, 24, palette[panes[:, 0] % len(palette)])


_STYLES = {"swirls": _swirls, "mosaic": _mosaic}


def load_style(style: str | Path, size: int) -> np.ndarray:
    """uint8 [size, size, 3]."""
    image_format = ImageFormat(size, channels=3)
    if draw := _STYLES.get(str(style)):
        axis = torch.linspace(0, 1, _SIDE)
        colours = draw(torch.cartesian_prod(axis, axis), Draws.of(0, "style", range(1)))
        return image_format.fit(Image.fromarray(colours.byte().view(_SIDE, _SIDE, 3).numpy()))
    if not (path := Path(style).expanduser()).is_file():
        raise UserError(f"There is no picture {path}. Set task.style to an image file, or to {' or '.join(_STYLES)}.")
    return image_format.decode(Source.at(path))
