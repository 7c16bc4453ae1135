from functools import partial

import pytest
import torch

from metaopt.optimizees.layout import Layout
from metaopt.optimizers import CoordinatewiseLSTM


class Problem:
    """A smooth convex loss with noisy minibatches, over two matrices and a vector. Each row has its own start."""

    layout = Layout({"wide.weight": (2, 3), "wide.bias": (2,), "tall.weight": (3, 2)})

    def __init__(self):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        self.matrix, self.noise, self.starts = draw(30, 14), draw(200, 30), draw(3, 14)

    def residual(self, params, step):
        return params @ self.matrix.to(params).T - 0.3 * self.noise[step].to(params)

    def loss(self, params, step=0):
        return (1 + self.residual(params, step).square()).sqrt().mean(-1) + 0.25 * params.square().sum(-1)

    def grad(self, params, step):
        residual = self.residual(params, step)
        return residual / (1 + residual.square()).sqrt() @ self.matrix.to(params) / 30 + 0.5 * params

    def hessian(self, params, step):
        matrix, curvature = self.matrix.to(params), (1 + self.residual(params, step).square()) ** -1.5
        return matrix.T * curvature[..., None, :] @ matrix / 30 + 0.5 * torch.eye(self.layout.size)

    def step(self, rule, state, change=lambda grad: grad):
        params, step = state.params, int(state.step[0])
        return rule(state, change(self.grad(params, step)), self.loss(params, step), lambda: self.hessian(params, step))

    def run(self, rule, start, steps, change=lambda grad: grad):
        state = rule.init(start, self.layout, steps)
        for _ in range(steps):
            state = self.step(rule, state, change)
        return state

    def run_torch(self, build, steps, schedule=None, clip=None):
        """The first row under a torch optimizer, which is given the three tensors."""
        weights = [x[0].clone().requires_grad_() for x in self.layout.unflatten(self.starts).values()]
        optimizer = build(weights)
        scheduler = schedule and schedule(optimizer)
        has_modes = hasattr(optimizer, "train")
        if has_modes:
            optimizer.train()
        for step in range(steps):
            optimizer.zero_grad()
            self.loss(torch.cat([weight.flatten() for weight in weights]), step).backward()
            if clip:
                clip(weights)
            optimizer.step()
            if scheduler:
                scheduler.step()
        if has_modes:
            optimizer.eval()
        return torch.cat([weight.detach().flatten() for weight in weights])


@pytest.fixture(scope="session")
def problem():
    return Problem()


@pytest.fixture
def learned():
    """Builds the same float64 LSTM rule each time, with a head that is not zero."""

    def build(**arguments):
        torch.manual_seed(0)
        rule = CoordinatewiseLSTM(width=4, **arguments)
        rule.lstm.matrices()[-1].uniform_(-1, 1)
        return rule.double()

    return build
