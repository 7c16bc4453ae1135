"""Task distributions."""

from collections.abc import Callable

from metaopt.tasks.base import Problems, Task
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.image_episodes import ImageFolder, MiniImageNet, Omniglot
from metaopt.tasks.learn2learn import Learn2Learn
from metaopt.tasks.mnist import MNIST, FashionMNIST
from metaopt.tasks.quadratics import Quadratics
from metaopt.tasks.surfaces import Surface

TASKS: dict[str, Callable[..., Task]] = {
    "quadratics": Quadratics,
    "surface": Surface,
    "mnist": MNIST,
    "fashion_mnist": FashionMNIST,
    "miniimagenet": MiniImageNet,
    "omniglot": Omniglot,
    "image_folder": ImageFolder,
    "learn2learn": Learn2Learn,
}

__all__ = [
    "MNIST",
    "TASKS",
    "Episodes",
    "FashionMNIST",
    "ImageFolder",
    "Learn2Learn",
    "MiniImageNet",
    "Omniglot",
    "Problems",
    "Quadratics",
    "Surface",
    "Task",
]
