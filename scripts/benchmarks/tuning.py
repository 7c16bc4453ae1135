"""Times the tuning of 4 rules over 12 rates, beside a `torch.optim` loop that does the same work.

Both take 100 steps at every setting and then measure the final loss. The loop gets its problems as one batch, and its
images already in floating point.
"""

from collections.abc import Callable
from functools import partial

import ports
import torch
from timing import median_seconds, options, print_header, print_race
from torch import Tensor
from torch.nn import functional

from metaopt.optimizers import SGD, Adam, Nesterov, RMSprop
from metaopt.tasks import MNIST, Quadratics, Task
from metaopt.training import Exam, Method

STEPS, QUADRATICS = 100, 16
RATES = [10 ** (exponent / 2) for exponent in range(-9, 3)]
RULES = {
    SGD: torch.optim.SGD,
    Nesterov: partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    RMSprop: torch.optim.RMSprop,
    Adam: torch.optim.Adam,
}


def batched(task: Task, problems: int) -> None:
    for rule in RULES:
        method = Method(rule())
        method.bind(task)
        Exam(task, "validation", problems, STEPS)(method, [{"lr": rate} for rate in RATES])


def looped(
    start: list[Tensor], loss: Callable[[list[Tensor]], Tensor], score: Callable[[list[Tensor]], object]
) -> None:
    for kind in RULES.values():
        for rate in RATES:
            weights = [x.clone().requires_grad_() for x in start]
            optimizer = kind(weights, lr=rate)
            for _ in range(STEPS):
                optimizer.zero_grad()
                loss(weights).backward()
                optimizer.step()
            with torch.no_grad():
                score(weights)


def race_on_quadratics(device: torch.device) -> None:
    matrix, y = torch.rand(QUADRATICS, 10, 10, device=device), torch.rand(QUADRATICS, 10, 1, device=device)

    def loss(weights: list[Tensor]) -> Tensor:
        return (matrix @ weights[0] - y).square().sum()

    theirs = partial(looped, [0.01 * torch.randn_like(y)], loss, loss)
    print_race(
        f"{QUADRATICS} quadratics", median_seconds(theirs, partial(batched, Quadratics().to(device), QUADRATICS))
    )


def race_on_mnist(device: torch.device) -> None:
    task = MNIST().to(device)
    images, labels = task.images["validation"].flatten(1) / 255, task.labels["validation"]
    others, answers = task.images["train"][:10_000].flatten(1) / 255, task.labels["train"][:10_000]

    def score(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        def logits(x: Tensor) -> Tensor:
            return functional.linear(functional.linear(x, *weights[:2]).sigmoid(), *weights[2:])

        return functional.cross_entropy(logits(images), labels), (logits(others).argmax(1) == answers).sum()

    start = [0.01 * torch.randn(shape, device=device) for shape in task.layout.shapes.values()]
    theirs = partial(looped, start, partial(ports.mlp_loss, images=images, labels=labels), score)
    print_race("MNIST MLP", median_seconds(theirs, partial(batched, task, 1)))


def main() -> None:
    chosen = options(__doc__, "quadratics", "mnist")
    print_header("Tuning 4 rules over 12 rates", "torch.optim (ms)", "metaopt (ms)", "Speed-up")
    for name in chosen.only:
        {"quadratics": race_on_quadratics, "mnist": race_on_mnist}[name](chosen.device)


if __name__ == "__main__":
    main()
