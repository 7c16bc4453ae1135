"""Hand-designed rules: tuned, differentiated through, and stepped in a user's loop."""

from collections.abc import Callable, Iterator
from functools import partial

import ports
import torch
from fixtures import MODELS, WIDTHS, flat_mnist, mnist, mnist_size, optimizer_step, rule_step
from racing import Race, Work, speed_up
from torch import Tensor
from torch.nn import functional

from metaopt import optimizers
from metaopt.tasks import Quadratics, Task
from metaopt.training import Exam, Method, Start, Trainer, Truncated

Weights = list[Tensor]
Setting = Callable[[Weights], torch.optim.Optimizer]

STEPS, UNROLL = 100, 20
RATES = [10 ** (exponent / 2) for exponent in range(-9, 3)]
IN_TORCH = {
    "sgd": torch.optim.SGD,
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "radam": torch.optim.RAdam,
    "adagrad": torch.optim.Adagrad,
    "adadelta": torch.optim.Adadelta,
}
TUNED = "sgd", "nesterov", "rmsprop", "adam"
GRID = [partial(IN_TORCH[name], lr=rate) for name in TUNED for rate in RATES]


def _tuning(task_on: Callable[[torch.device], Task], problems: int, device: torch.device) -> Work:
    task = task_on(device)

    def work() -> None:
        for name in TUNED:
            method = Method(optimizers.RULES[name]())
            method.bind(task)
            Exam(task, "validation", problems, STEPS)(method, [{"lr": rate} for rate in RATES])

    return work


def _loop(settings: list[Setting], start: Weights, loss: Callable[..., Tensor], score: Callable[..., object]) -> None:
    for setting in settings:
        weights = [x.clone().requires_grad_() for x in start]
        optimizer = setting(weights)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss(weights).backward()
            optimizer.step()
        with torch.no_grad():
            score(weights)


def loop_on_quadratics(settings: list[Setting], count: int, device: torch.device) -> Work:
    """The loop gets its problems as one batch."""
    matrix, y = torch.rand(count, 10, 10, device=device), torch.rand(count, 10, 1, device=device)

    def loss(weights: Weights) -> Tensor:
        return (matrix @ weights[0] - y).square().sum()

    return partial(_loop, settings, [0.01 * torch.randn_like(y)], loss, loss)


def _mlp_start(width: int, device: torch.device) -> Weights:
    return [0.01 * torch.randn(shape, device=device) for shape in [(width, 784), (width,), (10, width), (10,)]]


def loop_on_mnist(settings: list[Setting], width: int, device: torch.device) -> Work:
    images, labels = flat_mnist(device, "validation")
    others, answers = (x[:10_000].clone() for x in flat_mnist(device))

    def score(weights: Weights) -> tuple[Tensor, Tensor]:
        right = ports.mlp_logits(weights, others).argmax(1) == answers
        return functional.cross_entropy(ports.mlp_logits(weights, images), labels), right.sum()

    loss = partial(ports.mlp_loss, images=images, labels=labels)
    return partial(_loop, settings, _mlp_start(width, device), loss, score)


def _tunings() -> Iterator[Race]:
    """4 rules at 12 rates each take 100 steps, and are then scored."""
    for size, count in ("small", 1), ("usual", 16), ("tenfold", 160):
        yield Race(
            f"tuning/quadratics/{size}",
            f"{count} quadratic{'s' * (count > 1)}",
            partial(_tuning, Quadratics().to, count),
            {"torch.optim": partial(loop_on_quadratics, GRID, count)},
            speed_up(20 if size == "usual" else 2),
            gpu_warm_up=1,
        )
    for size, width in WIDTHS.items():
        yield Race(
            f"tuning/mnist/{size}",
            mnist_size(width),
            partial(_tuning, partial(mnist, width), 1),
            {"torch.optim": partial(loop_on_mnist, GRID, width)},
            speed_up(3 if size == "usual" else 2),
            gpu_warm_up=1,
        )


def _unrolled(width: int, device: torch.device) -> Work:
    """The derivative of a loss through 20 steps of Adam, in the starting weights, with second derivatives."""
    method, estimator = Method(optimizers.Adam(lr=0.01), Start(learned=True)), Truncated("train", "last", True)
    return Trainer(updates=1, horizon=UNROLL).source(mnist(width, device), method, estimator)


def _with_higher(width: int, device: torch.device) -> Work:
    import higher

    data, start = flat_mnist(device), [x.requires_grad_() for x in _mlp_start(width, device)]

    def work() -> None:
        optimizer, weights = higher.get_diff_optim(torch.optim.Adam(start, 0.01), start, device=device), start
        for _ in range(UNROLL):
            weights = optimizer.step(ports.mlp_loss(weights, *data), params=weights)
        torch.autograd.grad(ports.mlp_loss(weights, *data), start)

    return work


def _with_torchopt(width: int, device: torch.device) -> Work:
    import torchopt

    data, start = flat_mnist(device), [x.requires_grad_() for x in _mlp_start(width, device)]
    adam = torchopt.adam(0.01, use_accelerated_op=torchopt.accelerated_op_available(device))

    def work() -> None:
        state, weights = adam.init(start), start
        for _ in range(UNROLL):
            grads = list(torch.autograd.grad(ports.mlp_loss(weights, *data), weights, create_graph=True))
            updates, state = adam.update(grads, state, inplace=False)
            weights = torchopt.apply_updates(weights, updates, inplace=False)
        torch.autograd.grad(ports.mlp_loss(weights, *data), start)

    return work


def _step(name: str, size: str) -> Race:
    text, model = MODELS[size]
    ours = partial(rule_step, model, optimizers.RULES[name])
    peer = partial(optimizer_step, model, IN_TORCH[name])
    return Race(f"step/{name}/{size}", text, ours, {"torch.optim": peer}, speed_up(1 / 1.2, "within 1.2x"))


def races() -> list[Race]:
    unrolls = [
        Race(
            f"unrolled_adam/{size}",
            mnist_size(width),
            partial(_unrolled, width),
            {"higher": partial(_with_higher, width), "torchopt": partial(_with_torchopt, width)},
        )
        for size, width in WIDTHS.items()
    ]
    steps = [_step(name, size) for name in IN_TORCH for size in (MODELS if name == "adam" else ["usual"])]
    return [*_tunings(), *unrolls, *steps]
