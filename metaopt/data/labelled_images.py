"""A labelled image set as tensors: loaded, cut down and moved to a device once, however many tasks use it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from metaopt.data.labelled import Labelled
from metaopt.errors import UserError

_LUMA = 0.299, 0.587, 0.114
_IMAGES_AT_ONCE = 1000


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Each dict has an entry for each split. Tasks share the tensors, so nothing may write to them."""

    images: dict[str, Tensor]  # uint8 [N, height, width, channels]
    labels: dict[str, Tensor]
    fingerprint: str  # Of the files' contents.

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation of the training images' bytes."""
        counts = self.images["train"].flatten().bincount(minlength=256).cpu()
        values = torch.arange(256, dtype=torch.float64)
        mean = (values * counts).sum() / counts.sum()
        return mean.item(), values.cov(correction=0, fweights=counts).sqrt().item()


@lru_cache(maxsize=4)
def loaded(load: Callable[..., dict[str, Labelled]], *arguments: Any) -> LabelledImages:
    splits = load(*arguments)
    return LabelledImages(
        {name: torch.from_numpy(x.images).view(*x.images.shape[:3], -1) for name, x in splits.items()},
        {name: torch.from_numpy(x.labels).long() for name, x in splits.items()},
        "".join(f"{zlib.crc32(x.images.data, zlib.crc32(x.labels.data)):08x}" for x in splits.values()),
    )


@lru_cache(maxsize=32)
def shrunk(data: LabelledImages, size: int | None, grey: bool) -> LabelledImages:
    """Each new pixel is the mean of the area that it covers."""
    height, width, channels = data.images["train"].shape[1:]
    if size and size > min(height, width):
        raise UserError(f"These images are {height}×{width}. Set task.image_size to {min(height, width)} or less.")
    shape, grey = (size or height, size or width), grey and channels > 1
    if shape == (height, width) and not grey:
        return data

    def shrink(images: Tensor) -> Tensor:
        pixels = functional.adaptive_avg_pool2d(images.movedim(3, 1).float(), shape).movedim(1, 3)
        return (pixels @ torch.tensor(_LUMA)[:, None] if grey else pixels).round().byte()

    images = {name: torch.cat([*map(shrink, x.split(_IMAGES_AT_ONCE))]).contiguous() for name, x in data.images.items()}
    return replace(data, images=images)


@lru_cache(maxsize=32)
def of_classes(data: LabelledImages, classes: tuple[int, ...]) -> LabelledImages:
    """Keeps these labels, and numbers them from 0 in the order given."""
    if len(set(classes)) < max(len(classes), 2):
        raise UserError(f"task.classes={list(classes)} is not valid. List two or more labels, each once.")
    images, labels = {}, {}
    for name, old in data.labels.items():
        kept, labels[name] = (old[:, None] == torch.tensor(classes)).nonzero().T.contiguous()
        images[name] = data.images[name][kept]
        if not len(kept):
            raise UserError(f"The {name} split has no image with a label in {list(classes)}. Change task.classes.")
    return replace(data, images=images, labels=labels)


@lru_cache(maxsize=64)
def moved(data: LabelledImages, device: torch.device) -> LabelledImages:
    images, labels = ({name: x.to(device) for name, x in part.items()} for part in (data.images, data.labels))
    return replace(data, images=images, labels=labels)
