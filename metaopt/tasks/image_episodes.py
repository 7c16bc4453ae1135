"""Episodes drawn from images sorted by class: miniImageNet, Omniglot and users' folders."""

import os
import zlib
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from metaopt import files
from metaopt.arguments import Count, Split, Whole, checked
from metaopt.data.image_folder import load_image_folder
from metaopt.data.miniimagenet import load_miniimagenet
from metaopt.data.omniglot import load_omniglot
from metaopt.draws import Draws
from metaopt.tasks.class_episodes import ClassEpisodes


class ImageEpisodes(ClassEpisodes):
    """Training images are mirrored at random with `flip`, and moved by up to `shift` pixels each way."""

    noun = "images"

    @checked
    def __init__(self, splits: dict[str, Any], flip: bool = False, shift: Whole = 0, **episode: Any) -> None:
        self.flip, self.shift = flip, shift
        self.images = {name: torch.from_numpy(split.images) for name, split in splits.items()}
        self.fingerprint = splits["train"].fingerprint
        height, width, channels = self.images["train"].shape[1:]
        super().__init__(splits, (channels, height, width), **episode)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        self.images = {name: x.to(device) for name, x in self.images.items()}
        return super().to(device, dtype)

    def class_keys(self, split: Split) -> list[int]:
        """Of a class's name and its first image. Names alone recur in unrelated sets."""
        classes: Any = self.splits[split]
        firsts = zip(classes.names, accumulate(classes.counts, initial=0), strict=False)
        return [zlib.adler32(classes.images[at].tobytes()) << 31 ^ zlib.crc32(os.fsencode(name)) for name, at in firsts]

    def examples(self, split: Split, numbers: Tensor, draws: Draws) -> Tensor:
        images = self.images[split].index_select(0, numbers.flatten())
        if split == "train" and len(images):
            images = self._augment(images, draws)
        return self.pixels(images.unflatten(0, numbers.shape))

    def _augment(self, images: Tensor, draws: Draws) -> Tensor:
        count, height, width, channels = images.shape
        each, numbers = count // len(draws), torch.arange(count, device=self.device)
        if self.flip:
            images = torch.stack([images, images.flip(2)])[draws.fork("flip").integers(2, each).flatten(), numbers]
        if self.shift:
            down, right = draws.fork("shift").integers(2 * self.shift + 1, each, 2).view(-1, 2).unbind(1)
            padded = functional.pad(images.flatten(2), [self.shift * channels] * 2 + [self.shift] * 2)
            crops = padded.unfold(1, height, 1).unfold(2, width * channels, channels)
            images = crops[numbers, down, right].view(images.shape)
        return images


class MiniImageNet(ImageEpisodes):
    @checked
    def __init__(self, image_size: Count = 84, data_dir: Path | None = None, **episode: Any) -> None:
        super().__init__(load_miniimagenet(files.data_dir(data_dir), image_size), **episode)


class Omniglot(ImageEpisodes):
    @checked
    def __init__(self, image_size: Count = 28, data_dir: Path | None = None, **episode: Any) -> None:
        super().__init__(load_omniglot(files.data_dir(data_dir), image_size), **episode)


class ImageFolder(ImageEpisodes):
    @checked
    def __init__(self, root: Path, image_size: Count = 84, channels: Literal[1, 3] = 3, **episode: Any) -> None:
        super().__init__(load_image_folder(root.expanduser(), image_size, channels), **episode)
