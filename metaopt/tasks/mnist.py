"""Training a classifier on MNIST or Fashion-MNIST."""

import zlib
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from metaopt import files
from metaopt.arguments import Count, checked
from metaopt.data.mnist import CLASSES, Edition, load_mnist
from metaopt.draws import Draws
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Buffers, Network, Precision
from metaopt.tasks.base import Problems
from metaopt.tasks.classification import Classification, Labelled, accuracy, cross_entropy

_HELD_OUT = {"train": "validation", "validation": "train", "test": "validation"}
_MOST_HELD_OUT = 10_000
_IMAGES_AT_ONCE = 500


class MNIST(Classification):
    """A problem is a fresh network and its own stream of batches, drawn with replacement from one split's images.

    As in Andrychowicz et al. 2016, an optimizer is meta-trained on the training images and scored by how well it fits
    the test images. `held_out_accuracy` is measured on the images of another split.
    """

    edition: Edition = "MNIST"
    validation_metric = "mean_loss"

    @checked
    def __init__(
        self,
        network: Network = MLP,
        batch_size: Count = 128,
        precision: Precision = "float32",
        data_dir: Path | None = None,
    ) -> None:
        splits = load_mnist(files.data_dir(data_dir), self.edition)
        self.images = {name: torch.from_numpy(split.images)[..., None] for name, split in splits.items()}
        self.labels = {name: torch.from_numpy(split.labels).long() for name, split in splits.items()}
        self.fingerprint = "".join(
            f"{zlib.crc32(split.images.data, zlib.crc32(split.labels.data)):08x}" for split in splits.values()
        )
        self.batch_size = batch_size
        super().__init__(network, (1, *splits["train"].images.shape[1:]), CLASSES, precision)

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        self.images, self.labels = ({name: x.to(device) for name, x in d.items()} for d in (self.images, self.labels))
        return super().to(device, dtype)

    def batch(self, problems: Problems, step: int) -> Labelled:
        return self._draw(problems.draws.fork("batch", step), problems.split)

    def held_out_batch(self, problems: Problems, step: int) -> Labelled:
        return self._draw(problems.draws.fork("held out", step), _HELD_OUT[problems.split])

    def metrics(self, params: Tensor, buffers: Buffers, problems: Problems) -> dict[str, Tensor]:
        loss = cross_entropy(*self._predict(params, buffers, problems.split, None))
        right = accuracy(*self._predict(params, buffers, _HELD_OUT[problems.split], _MOST_HELD_OUT))
        return {"final_loss": loss, "held_out_accuracy": right}

    def _draw(self, draws: Draws, split: str) -> Labelled:
        images, labels = self.images[split], self.labels[split]
        chosen = draws.integers(len(images), self.batch_size)
        inputs = self.pixels(images.index_select(0, chosen.view(-1)).unflatten(0, chosen.shape))
        return Labelled(inputs, labels.take(chosen), train=True)

    def _predict(self, params: Tensor, buffers: Buffers, split: str, most: int | None) -> tuple[Tensor, Tensor]:
        parts = self.images[split][:most].split(_IMAGES_AT_ONCE)
        logits = [self.optimizee(params, buffers, self.pixels(part[None]), train=False)[0].mT for part in parts]
        return torch.cat(logits, 2).mT, self.labels[split][None, :most]


class FashionMNIST(MNIST):
    edition: Edition = "FashionMNIST"
