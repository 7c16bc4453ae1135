"""Times a step of `TorchOptimizer` with Adam beside one of `torch.optim.Adam` at its defaults."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torchvision.models import resnet18

from metaopt.optimizers import Adam
from metaopt.optimizers.adapter import TorchOptimizer

TARGET = 1.2
SECONDS = 3.0
WARMUP_STEPS = 5
MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP 784-20-10": lambda: nn.Sequential(nn.Linear(784, 20), nn.Linear(20, 10)),
    "MLP 784-512-512-10": lambda: nn.Sequential(nn.Linear(784, 512), nn.Linear(512, 512), nn.Linear(512, 10)),
    "ResNet-18": resnet18,
}


def median_step_seconds(*optimizers: torch.optim.Optimizer) -> list[float]:
    """The optimizers take turns, so that a busy machine slows all alike."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline or len(rounds) < 4 * WARMUP_STEPS:
        rounds.append([step_seconds(optimizer) for optimizer in optimizers])
    return [statistics.median(times) for times in zip(*rounds[WARMUP_STEPS:], strict=True)]


def step_seconds(optimizer: torch.optim.Optimizer) -> float:
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, CPU, threads: {torch.get_num_threads()}\n")
    print(f"| Model | Weights | torch.optim.Adam (ms) | TorchOptimizer (ms) | Ratio | At most {TARGET} |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    for name, build in MODELS.items():
        model = build()
        twin = copy.deepcopy(model)
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        theirs, ours = median_step_seconds(
            torch.optim.Adam(model.parameters()), TorchOptimizer(twin.parameters(), Adam())
        )
        size, ratio = sum(weight.numel() for weight in model.parameters()), ours / theirs
        verdict = "met" if ratio <= TARGET else "missed"
        print(f"| {name} | {size:,} | {theirs * 1e3:.3f} | {ours * 1e3:.3f} | {ratio:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
