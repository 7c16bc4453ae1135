"""The models, data and meta-update that several benchmarks use."""

from collections.abc import Callable
from functools import partial

import torch
from racing import Work
from torch import Tensor, nn
from torchvision.models import resnet18

from metaopt import TorchOptimizer
from metaopt.optimizees import MLP
from metaopt.optimizers import Adam, Rule
from metaopt.tasks import MNIST, Task
from metaopt.tasks.solver import Solver
from metaopt.training import Estimator, Trainer
from metaopt.training.meta_step import MetaStep

WIDTHS = {"small": 2, "usual": 20, "tenfold": 200}  # Of the MNIST MLP.
Model = Callable[[], nn.Module]


def mnist(width: int, device: torch.device) -> MNIST:
    return MNIST(partial(MLP, width=width)).to(device)


def mnist_size(width: int) -> str:
    return f"MNIST MLP of {795 * width + 10:,} weights"


def flat_mnist(device: torch.device, split: str = "train") -> tuple[Tensor, Tensor]:
    """Peers get their images already in floating point."""
    task = MNIST().to(device)
    return task.images[split].flatten(1) / 255, task.labels[split]


def cifar_resnet18() -> nn.Module:
    model = resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


MODELS: dict[str, tuple[str, Model]] = {
    "small": ("MLP 784-20-10", partial(MLP, (784,), 10)),
    "usual": ("MLP 784-512-512-10", partial(MLP, (784,), 10, width=512, depth=2)),
    "tenfold": ("ResNet-18", cifar_resnet18),
}


def optimizer_step(model: Model, optimizer: Callable[..., torch.optim.Optimizer], device: torch.device) -> Work:
    named = list(model().to(device).named_parameters())
    for _, weight in named:
        weight.grad = torch.randn_like(weight)
    return optimizer(named).step


def rule_step(model: Model, rule: Callable[[], Rule], device: torch.device) -> Work:
    return optimizer_step(model, partial(TorchOptimizer, rule=rule()), device)


def meta_update(task: Task, model: Solver, estimator: Estimator | None = None, **trainer: int) -> Work:
    """What the trainer does once an update: draw problems, unroll, differentiate, and step with Adam."""
    source = Trainer(updates=1, **trainer).source(task, model, estimator)
    step = MetaStep(model, Adam())
    return lambda: step(source(), 0.0)
