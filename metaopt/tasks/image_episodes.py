"""Episodes drawn from images sorted by class: miniImageNet, Omniglot and users' folders."""

from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from metaopt import files
from metaopt.arguments import Count, Split, Whole, checked
from metaopt.data.cache import ClassImages
from metaopt.data.image_folder import load_image_folder
from metaopt.data.miniimagenet import load_miniimagenet
from metaopt.data.omniglot import load_omniglot
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.tasks.episodes import Episodes, Size


class ImageEpisodes(Episodes):
    """Classes are drawn without replacement and labelled in the order drawn, and no image is drawn twice.

    Training images are mirrored at random with `flip`, and moved by up to `shift` pixels each way.
    """

    @checked
    def __init__(self, splits: dict[str, Any], flip: bool = False, shift: Whole = 0, **episode: Any) -> None:
        self.splits: dict[str, ClassImages] = splits
        self.flip, self.shift = flip, shift
        self.images = {name: torch.from_numpy(split.images) for name, split in splits.items()}
        self.counts = {name: torch.tensor(split.counts) for name, split in splits.items()}
        self.fingerprint = splits["train"].fingerprint
        height, width, channels = self.images["train"].shape[1:]
        super().__init__((channels, height, width), **episode)
        self.check("train", self.train_size)
        self.check("validation", self.size)
        self.check("test", self.size)

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        self.images, self.counts = ({name: x.to(device) for name, x in d.items()} for d in (self.images, self.counts))
        return super().to(device, dtype)

    def classes(self, split: Split) -> int:
        return len(self.splits[split].names)

    def check(self, split: Split, size: Size) -> None:
        classes = self.splits[split]
        if len(classes.names) < size.ways:
            raise UserError(
                f"The {split} split has {len(classes.names)} classes, and an episode needs {size.ways}. "
                "Add classes or lower the number of ways."
            )
        count, name = min(zip(classes.counts, classes.names, strict=True))
        if count < size.shots + size.queries:
            raise UserError(
                f"Class '{name}' of the {split} split has {count} images, and an episode needs "
                f"{size.shots + size.queries} ({size.shots} shots and {size.queries} queries). "
                "Add images, or lower task.shots or task.queries."
            )

    def choose(self, draws: Draws, split: Split, size: Size) -> tuple[Tensor, Tensor]:
        """Classes [problems, ways] and the numbers of their images [problems, ways, shots + queries]."""
        counts, most = self.counts[split], int(max(self.splits[split].counts))
        classes = draws.fork("classes").distinct(len(counts), size.ways)
        absent = torch.arange(most, device=self.device) >= counts[classes, None]
        order = draws.fork("images").integers(2**62, size.ways, most).masked_fill(absent, -1)
        return classes, (counts.cumsum(0) - counts)[classes, None] + order.topk(size.shots + size.queries).indices

    def draw(self, draws: Draws, split: Split, size: Size) -> dict[str, Tensor]:
        classes, numbers = self.choose(draws, split, size)
        data = {"classes": classes}
        for name, part in zip(("support", "query"), numbers.split([size.shots, size.queries], 2), strict=True):
            images = self.images[split].index_select(0, part.flatten())
            if split == "train" and len(images):
                images = self._augment(images, draws.fork(name))
            data[name] = self.pixels(images.unflatten(0, (len(draws), part[0].numel())))
        return data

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
