"""Times an exact meta-update of the Coordinatewise LSTM beside a plain `nn.LSTMCell` port and its compiled form."""

from collections.abc import Callable

import ports
import torch
from timing import median_seconds, meta_update, options, print_header, print_race
from torch import Tensor

from metaopt.optimizers import CoordinatewiseLSTM
from metaopt.tasks import MNIST, Quadratics, Task
from metaopt.training import Method, Truncated

HORIZON, UNROLL = 100, 20
Problem = Callable[[], tuple[Tensor, ports.Loss]]


def mnist(task: MNIST) -> Problem:
    images, labels = task.images["train"].flatten(1) / 255, task.labels["train"]

    def loss(theta: Tensor) -> Tensor:
        parts = zip(theta.split(task.layout.sizes), task.layout.shapes.values(), strict=True)
        return ports.mlp_loss([part.view(shape) for part, shape in parts], images, labels)

    return lambda: (0.01 * torch.randn(task.layout.size, device=task.device), loss)


def quadratics(count: int, device: torch.device) -> Problem:
    def problem() -> tuple[Tensor, ports.Loss]:
        matrix, y = torch.rand(count, 10, 10, device=device), torch.rand(count, 10, 1, device=device)
        start = 0.01 * torch.randn(count * 10, device=device)
        return start, lambda theta: (matrix @ theta.view(count, 10, 1) - y).square().sum()

    return problem


def race(name: str, task: Task, problem: Problem, p: float | None, meta_batch: int) -> None:
    peers = [
        ports.coordinatewise_updates(
            ports.CoordinatewiseLSTM(p is not None).to(task.device), problem, compiled, HORIZON, UNROLL
        ).__next__
        for compiled in (False, True)
    ]
    method = Method(CoordinatewiseLSTM(p=p, replay_share=1.0))
    ours = meta_update(task, method, Truncated(), HORIZON, UNROLL, meta_batch)
    warmup = 2 if task.device.type == "cpu" else 3 * HORIZON // UNROLL
    print_race(name, median_seconds(*peers, ours, warmup=warmup, rounds=5))


def main() -> None:
    chosen = options(__doc__, "mnist", "quadratics")
    print_header("Meta-update, 20 steps", "Plain (ms)", "Compiled (ms)", "metaopt (ms)", "Speed-up")
    if "mnist" in chosen.only:
        task = MNIST().to(chosen.device)
        race("MNIST MLP", task, mnist(task), 10.0, 1)
    if "quadratics" in chosen.only:
        race("128 quadratics", Quadratics().to(chosen.device), quadratics(128, chosen.device), None, 128)


if __name__ == "__main__":
    main()
