"""Times the derivative of a loss through 20 steps of Adam on the MNIST MLP, beside higher and torchopt.

It is taken with respect to the starting weights, with second derivatives kept.
"""

import higher
import ports
import torch
import torchopt
from timing import median_seconds, options, print_header, print_race
from torch import nn

from metaopt.optimizers import Adam
from metaopt.tasks import MNIST
from metaopt.training import Method, Start, Trainer, Truncated

STEPS, RATE = 20, 0.01


def main() -> None:
    task = MNIST().to(options(__doc__, "mnist").device)
    data = task.images["train"].flatten(1) / 255, task.labels["train"]
    model = nn.Sequential(nn.Linear(784, 20), nn.Linear(20, 10)).to(task.device)
    start = list(model.parameters())

    def with_higher() -> None:
        optimizer = higher.get_diff_optim(torch.optim.Adam(start, RATE), start, device=task.device)
        weights = start
        for _ in range(STEPS):
            weights = optimizer.step(ports.mlp_loss(weights, *data), params=weights)
        torch.autograd.grad(ports.mlp_loss(weights, *data), start)

    def with_torchopt() -> None:
        adam, weights = torchopt.adam(RATE, use_accelerated_op=torchopt.accelerated_op_available(task.device)), start
        state = adam.init(weights)
        for _ in range(STEPS):
            grads = list(torch.autograd.grad(ports.mlp_loss(weights, *data), weights, create_graph=True))
            updates, state = adam.update(grads, state, inplace=False)
            weights = torchopt.apply_updates(weights, updates, inplace=False)
        torch.autograd.grad(ports.mlp_loss(weights, *data), start)

    method = Method(Adam(lr=RATE), Start(learned=True))
    ours = Trainer(updates=1, horizon=STEPS).source(task, method, Truncated(weights="last", second_order=True))
    print_header("Through 20 steps of Adam", "higher (ms)", "torchopt (ms)", "metaopt (ms)", "Speed-up")
    print_race("MNIST MLP", median_seconds(with_higher, with_torchopt, ours, warmup=3))


if __name__ == "__main__":
    main()
