"""Fitting a network to MNIST, Fashion-MNIST or CIFAR-10: as a classifier, or as an autoencoder."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from metaopt import files
from metaopt.arguments import Count, checked
from metaopt.data.cifar10 import load_cifar10
from metaopt.data.labelled import CLASSES
from metaopt.data.labelled_images import loaded, moved, of_classes, shrunk
from metaopt.data.mnist import load_mnist
from metaopt.draws import Draws
from metaopt.kernels.backend import cpu_kernel, fusing
from metaopt.optimizees.convnet import ConvNet
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Network, Precision
from metaopt.optimizees.rows import for_rows
from metaopt.tasks.classification import Classification, accuracy
from metaopt.tasks.fitting import Fitting, Measure
from metaopt.tasks.supervised import Labelled

ImageSet = Literal["mnist", "fashion_mnist", "cifar10"]
Label = Annotated[int, Field(ge=0, lt=CLASSES)]


class Images(Fitting):
    """Pixels lie in [0, 1], or have mean 0 and variance 1 over the training split with `standardize`.

    `classes` keeps some of the labels. `image_size` shrinks the images, and `grey` drops their colour.
    """

    dataset: ImageSet
    default_network: Any = MLP

    @checked
    def __init__(
        self,
        network: Network | None = None,
        batch_size: Count = 128,
        precision: Precision = "float32",
        data_dir: Path | None = None,
        classes: tuple[Label, ...] | None = None,
        image_size: Count | None = None,
        grey: bool = False,
        standardize: bool = False,
    ) -> None:
        folder = files.data_dir(data_dir).absolute()
        if self.dataset == "cifar10":
            data = loaded(load_cifar10, folder)
        else:
            data = loaded(load_mnist, folder, "MNIST" if self.dataset == "mnist" else "FashionMNIST")
        data = shrunk(data, image_size, grey)
        self._data = data if classes is None else of_classes(data, classes)
        self.images, self.labels, self.fingerprint = self._data.images, self._data.labels, data.fingerprint
        self._moments = self._data.moments if standardize else None
        height, width, channels = self.images["train"].shape[1:]
        shape = channels, height, width
        outputs = self._outputs(shape, len(classes) if classes else CLASSES)
        super().__init__(self.default_network if network is None else network, shape, outputs, batch_size, precision)
        self.check_outputs(outputs)

    def _outputs(self, input_shape: tuple[int, ...], classes: int) -> int:
        return classes

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        data = moved(self._data, torch.device(device))
        self.images, self.labels = data.images, data.labels
        return super().to(device, dtype)

    def count(self, split: str) -> int:
        return len(self.labels[split])

    def examples(self, split: str, numbers: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self.images[split].index_select(0, numbers.view(-1)).unflatten(0, numbers.shape).to(self.dtype)
        if self._moments:
            mean, deviation = self._moments
            pixels.sub_(mean).div_(deviation or 1)
        else:
            pixels.mul_(1 / 255)
        return pixels.movedim(-1, -3), self.labels[split].take(numbers)

    def _draw(self, draws: Draws, split: str, size: int) -> Labelled:
        own = (self.examples, self.count) == (Images.examples.__get__(self), Images.count.__get__(self))
        if self._moments or not (own and fusing() and self.device.type == "cpu" and self.dtype == torch.float32):
            return super()._draw(draws, split, size)
        pixels, labels = cpu_kernel("batches").drawn(draws, size, self.images[split], self.labels[split])
        return Labelled(pixels, labels, train=True)


class ImageClassification(Images, Classification):
    def held_out_measures(self) -> dict[str, Measure]:
        return {"held_out_accuracy": accuracy}


class MNIST(ImageClassification):
    dataset: ImageSet = "mnist"


class FashionMNIST(ImageClassification):
    dataset: ImageSet = "fashion_mnist"


class CIFAR10(ImageClassification):
    dataset: ImageSet = "cifar10"
    default_network = ConvNet


class Autoencoder(Images):
    """The network has an output for each value of its input, and the loss is their mean squared difference."""

    default_network = staticmethod(partial(MLP, width=48, depth=5, activation="relu", init_std=None))

    @checked
    def __init__(self, network: Network | None = None, dataset: ImageSet = "mnist", **images: Any) -> None:
        self.dataset = dataset
        super().__init__(network, **images)

    def _outputs(self, input_shape: tuple[int, ...], classes: int) -> int:
        return math.prod(input_shape)

    def examples(self, split: str, numbers: Tensor) -> tuple[Tensor, Tensor]:
        pixels, _ = super().examples(split, numbers)
        return pixels, pixels.flatten(2)

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - for_rows(targets, len(outputs))).square().mean((1, 2))
