"""Times a step of `TorchOptimizer` with Adam beside one of `torch.optim.Adam` at its defaults."""

import copy
from collections.abc import Callable

import torch
from timing import median_seconds, options, print_header
from torch import nn
from torchvision.models import resnet18

from metaopt.optimizers import Adam
from metaopt.optimizers.adapter import TorchOptimizer

MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP 784-20-10": lambda: nn.Sequential(nn.Linear(784, 20), nn.Linear(20, 10)),
    "MLP 784-512-512-10": lambda: nn.Sequential(nn.Linear(784, 512), nn.Linear(512, 512), nn.Linear(512, 10)),
    "ResNet-18": resnet18,
}


def main() -> None:
    chosen = options(__doc__, *MODELS)
    print_header("One step", "torch.optim.Adam (ms)", "TorchOptimizer (ms)", "Share of torch's time")
    for name in chosen.only:
        model = MODELS[name]().to(chosen.device)
        twin = copy.deepcopy(model)
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        steps = torch.optim.Adam(model.parameters()).step, TorchOptimizer(twin.parameters(), Adam()).step
        theirs, ours = median_seconds(*steps, warmup=5, rounds=15)
        print(f"| {name} | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
