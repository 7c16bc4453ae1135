"""The two LSTM optimizers in plain PyTorch, as a careful researcher would write them. They use nothing of metaopt."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

Loss = Callable[[Tensor], Tensor]
States = list[tuple[Tensor, Tensor]]


def preprocess(x: Tensor, p: float = 10.0) -> Tensor:
    large = x.abs() >= math.exp(-p)
    first = torch.where(large, (x.abs() + 1e-30).log() / p, -1.0)
    return torch.stack([first, torch.where(large, x.sign(), x * math.exp(p))], -1)


class CoordinatewiseLSTM(nn.Module):
    def __init__(self, preprocessed: bool, width: int = 20) -> None:
        super().__init__()
        self.preprocessed, self.width = preprocessed, width
        self.cells = nn.ModuleList([nn.LSTMCell(2 if preprocessed else 1, width), nn.LSTMCell(width, width)])
        self.head = nn.Linear(width, 1)

    def forward(self, grad: Tensor, states: States) -> tuple[Tensor, States]:
        x, new = preprocess(grad) if self.preprocessed else grad[:, None], []
        for cell, state in zip(self.cells, states, strict=True):
            new.append(cell(x, state))
            x = new[-1][0]
        return 0.01 * self.head(x)[:, 0], new


def coordinatewise_updates(
    lstm: CoordinatewiseLSTM, problem: Callable[[], tuple[Tensor, Loss]], compiled: bool, horizon: int, unroll: int
) -> Iterator[None]:
    """Each item is one meta-update. `problem` gives flat starting weights and their loss."""
    optimizer, step = torch.optim.Adam(lstm.parameters()), torch.compile(lstm, dynamic=False) if compiled else lstm
    while True:
        theta, loss_of = problem()
        states = [(theta.new_zeros(len(theta), lstm.width), theta.new_zeros(len(theta), lstm.width)) for _ in range(2)]
        for _ in range(horizon // unroll):
            theta, states = theta.detach().requires_grad_(), [(h.detach(), c.detach()) for h, c in states]
            total = 0.0
            for _ in range(unroll):
                loss = loss_of(theta)
                (grad,) = torch.autograd.grad(loss, theta, retain_graph=True)
                update, states = step(grad, states)
                theta, total = theta + update, total + loss
            optimizer.zero_grad()
            (total + loss_of(theta)).backward()
            optimizer.step()
            yield


class MetaLearnerLSTM(nn.Module):
    def __init__(self, learner: nn.Module, width: int = 20) -> None:
        super().__init__()
        self.shapes = {name: weight.shape for name, weight in learner.named_parameters()}
        self.run = lambda weights, images: torch.func.functional_call(learner, weights, images)
        self.start = nn.Parameter(nn.utils.parameters_to_vector(learner.parameters()).detach())
        self.cell, self.forget, self.rate = nn.LSTMCell(4, width), nn.Linear(width + 2, 1), nn.Linear(width + 2, 1)
        nn.init.constant_(self.forget.bias, 4.5)
        nn.init.constant_(self.rate.bias, -4.5)

    def loss(self, theta: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        parts = theta.split([shape.numel() for shape in self.shapes.values()])
        weights = {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}
        return functional.cross_entropy(self.run(weights, images), labels)

    def forward(self, support: tuple[Tensor, Tensor], query: tuple[Tensor, Tensor], steps: int) -> Tensor:
        theta, state = self.start[:, None], None
        forget, rate = torch.zeros_like(theta), torch.zeros_like(theta)
        for _ in range(steps):
            loss = self.loss(at := theta[:, 0].detach().requires_grad_(), *support)
            (grad,) = torch.autograd.grad(loss, at)
            state = self.cell(torch.cat([preprocess(loss.detach()).expand(len(grad), 2), preprocess(grad)], 1), state)
            forget = self.forget(torch.cat([state[0], theta, forget], 1))
            rate = self.rate(torch.cat([state[0], theta, rate], 1))
            theta = forget.sigmoid() * theta - rate.sigmoid() * grad[:, None]
        return self.loss(theta[:, 0], *query)


def mlp_loss(weights: list[Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """The sigmoid MLP's loss on a fresh batch of 128, from flat float images."""
    chosen = torch.randint(len(images), (128,), device=images.device)
    hidden = functional.linear(images[chosen], *weights[:2]).sigmoid()
    return functional.cross_entropy(functional.linear(hidden, *weights[2:]), labels[chosen])
