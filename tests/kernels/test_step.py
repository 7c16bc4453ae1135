from functools import partial

import pytest
import torch

from metaopt import TorchOptimizer
from metaopt.kernels import step_cpu
from metaopt.optimizers import RULES, Adam, Nesterov

pytestmark = pytest.mark.usefixtures("seeded_torch")
SIZE = 9001
IN_TORCH = {
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


@pytest.fixture
def calls(monkeypatch):
    seen, step = [], step_cpu.step
    monkeypatch.setattr(step_cpu, "step", lambda *arguments: seen.append(step(*arguments)))
    return seen


@pytest.mark.parametrize("name", IN_TORCH)
def test_each_row_takes_torchs_steps_at_its_own_rate(name, calls):
    rates, start = torch.tensor([[0.001], [0.03], [0.5]]), torch.randn(3, SIZE)
    weights = [x.double() for x in start]
    theirs = IN_TORCH[name]([{"params": x, "lr": lr.item()} for x, lr in zip(weights, rates, strict=True)])
    rule = RULES[name]().replace(lr=rates, in_place=True)
    state = rule.init(start)
    for grad in torch.randn(5, 3, SIZE) * (torch.arange(SIZE) % 10):
        state = rule(state, grad)
        for weight, row in zip(weights, grad, strict=True):
            weight.grad = row.double()
        theirs.step()
    assert len(calls) == 5
    torch.testing.assert_close(state.params, torch.stack(weights).float(), rtol=1e-5, atol=2e-5)


def test_autograd_notices_a_step_between_its_passes(calls):
    weight = torch.nn.Parameter(torch.randn(5 * SIZE))
    weight.grad, loss = torch.ones_like(weight), weight.square().sum()
    TorchOptimizer([weight], Adam()).step()
    assert calls
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_keeps_its_own_direction():
    class Still(Nesterov):
        def direction(self, grad, velocity):
            return 0 * velocity

    weight = torch.nn.Parameter(torch.ones(SIZE))
    weight.grad = torch.ones(SIZE)
    TorchOptimizer([weight], Still()).step()
    assert weight.eq(1).all()


def test_a_fading_average_reaches_zero_and_torch_keeps_its_subnormal_numbers():
    rule = Adam().replace(in_place=True)
    state = rule(rule.init(torch.zeros(1, SIZE)), torch.full((1, SIZE), 1e-36))
    for _ in range(30):
        state = rule(state, torch.zeros(1, SIZE))
    assert not state.memory["m"].any()
    assert (torch.full((2**17,), 1e-37) / 100).all()  # Enough for every thread to take some.
