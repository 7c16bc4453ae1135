"""Task distributions."""

from collections.abc import Callable

from metaopt.tasks.base import Problems, Task
from metaopt.tasks.datasets import DatasetEpisodes, DatasetFitting
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.function import Function
from metaopt.tasks.image_episodes import ImageFolder, MiniImageNet, Omniglot
from metaopt.tasks.images import CIFAR10, MNIST, Autoencoder, FashionMNIST
from metaopt.tasks.learn2learn import Learn2Learn
from metaopt.tasks.quadratics import Quadratics
from metaopt.tasks.style_transfer import StyleTransfer
from metaopt.tasks.supervised import Labelled, Supervised
from metaopt.tasks.surfaces import Surface
from metaopt.tasks.text import Text

TASKS: dict[str, Callable[..., Task]] = {
    "quadratics": Quadratics,
    "surface": Surface,
    "mnist": MNIST,
    "fashion_mnist": FashionMNIST,
    "cifar10": CIFAR10,
    "autoencoder": Autoencoder,
    "text": Text,
    "style_transfer": StyleTransfer,
    "miniimagenet": MiniImageNet,
    "omniglot": Omniglot,
    "image_folder": ImageFolder,
    "learn2learn": Learn2Learn,
    "dataset": DatasetFitting,
    "dataset_episodes": DatasetEpisodes,
    "function": Function,
}

__all__ = [
    "CIFAR10",
    "MNIST",
    "TASKS",
    "Autoencoder",
    "DatasetEpisodes",
    "DatasetFitting",
    "Episodes",
    "FashionMNIST",
    "Function",
    "ImageFolder",
    "Labelled",
    "Learn2Learn",
    "MiniImageNet",
    "Omniglot",
    "Problems",
    "Quadratics",
    "StyleTransfer",
    "Supervised",
    "Surface",
    "Task",
    "Text",
]
