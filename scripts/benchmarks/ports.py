"""Learned optimizers in plain PyTorch, as a careful researcher would write them. They use nothing of metaopt."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

Loss = Callable[[Tensor], Tensor]
Problem = Callable[[], tuple[Tensor, Loss]]  # Draws flat starting weights, and their loss.
States = list[tuple[Tensor, Tensor]]


def preprocess(x: Tensor, p: float = 10.0) -> Tensor:
    large = x.abs() >= math.exp(-p)
    first = torch.where(large, (x.abs() + 1e-30).log() / p, -1.0)
    return torch.stack([first, torch.where(large, x.sign(), x * math.exp(p))], -1)


class CoordinatewiseLSTM(nn.Module):
    """A state is a list of pairs: each layer's output and cell."""

    def __init__(self, preprocessed: bool = True, width: int = 20) -> None:
        super().__init__()
        self.preprocessed, self.width = preprocessed, width
        self.cells = nn.ModuleList([nn.LSTMCell(2 if preprocessed else 1, width), nn.LSTMCell(width, width)])
        self.head = nn.Linear(width, 1)

    def initial(self, theta: Tensor) -> States:
        return [(theta.new_zeros(len(theta), self.width), theta.new_zeros(len(theta), self.width)) for _ in range(2)]

    def run(self, x: Tensor, states: States) -> tuple[Tensor, States]:
        new = []
        for cell, state in zip(self.cells, states, strict=True):
            new.append(cell(x, state))
            x = new[-1][0]
        return self.head(x)[:, 0], new

    def forward(self, grad: Tensor, states: States) -> tuple[Tensor, States]:
        output, states = self.run(preprocess(grad) if self.preprocessed else grad[:, None], states)
        return 0.01 * output, states


class RNNprop(CoordinatewiseLSTM):
    """The state's first pair is Adam's averages, and the second their corrections."""

    def initial(self, theta: Tensor) -> States:
        averages = torch.zeros_like(theta), torch.zeros_like(theta)
        return [averages, (theta.new_zeros(()), theta.new_zeros(())), *super().initial(theta)]

    def forward(self, grad: Tensor, states: States) -> tuple[Tensor, States]:
        (m, v), filled, *states = states
        m, v, filled = m.lerp(grad, 0.05), v.lerp(grad * grad, 0.05), tuple(0.95 * x + 0.05 for x in filled)
        size = (v / filled[1]).sqrt() + 1e-8
        output, states = self.run(torch.stack([grad, m / filled[0]], 1) / size[:, None], states)
        return -0.1 * output.tanh(), [(m, v), filled, *states]


def truncated_updates(
    lstm: CoordinatewiseLSTM, problem: Problem, horizon: int, unroll: int, second_order: bool = False
) -> Iterator[None]:
    """Each item is one meta-update."""
    optimizer = torch.optim.Adam(lstm.parameters())
    while True:
        theta, loss_of = problem()
        states = lstm.initial(theta)
        for _ in range(horizon // unroll):
            theta, states = theta.detach().requires_grad_(), [(h.detach(), c.detach()) for h, c in states]
            total = 0.0
            for _ in range(unroll):
                loss = loss_of(theta)
                (grad,) = torch.autograd.grad(loss, theta, retain_graph=True, create_graph=second_order)
                update, states = lstm(grad, states)
                theta, total = theta + update, total + loss
            optimizer.zero_grad()
            (total + loss_of(theta)).backward()
            optimizer.step()
            yield


@torch.no_grad()
def persistent_es_updates(
    lstm: CoordinatewiseLSTM, problem: Problem, horizon: int, unroll: int, pairs: int
) -> Iterator[None]:
    weights = list(lstm.parameters())
    mean = nn.utils.parameters_to_vector(weights)
    optimizer = torch.optim.Adam([mean])
    while True:
        problems, xi = [problem() for _ in range(pairs)], mean.new_zeros(pairs, len(mean))
        particles = [[(theta, lstm.initial(theta))] * 2 for theta, _ in problems]
        for _ in range(horizon // unroll):
            epsilon, differences = 0.01 * torch.randn_like(xi), mean.new_zeros(pairs)
            for pair, side in itertools.product(range(pairs), range(2)):
                sign, (theta, states) = 1 - 2 * side, particles[pair][side]
                nn.utils.vector_to_parameters(mean + sign * epsilon[pair], weights)
                for _ in range(unroll):
                    with torch.enable_grad():
                        loss = problems[pair][1](at := theta.detach().requires_grad_())
                        (grad,) = torch.autograd.grad(loss, at)
                    update, states = lstm(grad, states)
                    theta = theta + update
                    differences[pair] += sign * loss
                particles[pair][side] = theta, states
            xi += epsilon
            mean.grad = differences @ xi / (2 * 0.01**2 * pairs)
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


def mlp_logits(weights: list[Tensor], images: Tensor) -> Tensor:
    return functional.linear(functional.linear(images, *weights[:2]).sigmoid(), *weights[2:])


def mlp_loss(weights: list[Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """The sigmoid MLP's loss on a fresh batch of 128, from flat float images."""
    chosen = torch.randint(len(images), (128,), device=images.device)
    return functional.cross_entropy(mlp_logits(weights, images[chosen]), labels[chosen])


def mlp_problems(width: int, count: int, images: Tensor, labels: Tensor) -> Problem:
    shapes = [(width, 784), (width,), (10, width), (10,)]
    sizes = [math.prod(shape) for shape in shapes]

    def loss_of_one(theta: Tensor) -> Tensor:
        return mlp_loss([x.view(shape) for x, shape in zip(theta.split(sizes), shapes, strict=True)], images, labels)

    def loss_of_many(theta: Tensor) -> Tensor:
        first, bias, second, last_bias = theta.view(count, -1).split(sizes, 1)
        chosen = torch.randint(len(images), (count, 128), device=images.device)
        hidden = torch.baddbmm(bias[:, None], images[chosen], first.view(count, width, -1).mT).sigmoid()
        logits = torch.baddbmm(last_bias[:, None], hidden, second.view(count, 10, -1).mT)
        return count * functional.cross_entropy(logits.flatten(0, 1), labels[chosen].flatten())

    loss = loss_of_one if count == 1 else loss_of_many
    return lambda: (0.01 * torch.randn(count * sum(sizes), device=images.device), loss)


def quadratic_problems(count: int, device: torch.device) -> Problem:
    def problem() -> tuple[Tensor, Loss]:
        matrix, y = torch.rand(count, 10, 10, device=device), torch.rand(count, 10, 1, device=device)
        start = 0.01 * torch.randn(count * 10, device=device)
        return start, lambda theta: (matrix @ theta.view(count, 10, 1) - y).square().sum()

    return problem
