"""The rules built on an LSTM, against versions written with `nn.LSTMCell` for one problem at a time."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from metaopt.errors import UserError
from metaopt.kernels import lstm_cpu
from metaopt.optimizers import NTMBFGS, CoordinatewiseLSTM, GlobalAveragingLSTM, Grouped, RNNprop
from metaopt.optimizers.coordinatewise_lstm import log_and_sign

STEPS = 12


def network(rule, averaged=0):
    """A function from each step's inputs [P, inputs] to its outputs, which keeps its own state."""
    *layers, head = rule.lstm.shape.matrices(rule.lstm.weights)
    states = [None] * len(layers)

    def step(x):
        for index, matrix in enumerate(layers):
            ih, hh, bias = matrix.split([x.shape[1], rule.width, 1], 1)
            weights = {"weight_ih": ih, "weight_hh": hh, "bias_ih": bias[:, 0], "bias_hh": 0 * bias[:, 0]}
            x, c = torch.func.functional_call(nn.LSTMCell(x.shape[1], rule.width), weights, (x, states[index]))
            x = torch.where(torch.arange(rule.width) < averaged, x.mean(0), x)
            states[index] = x, c
        return x @ head[:, :-1].T + head[:, -1]

    return step


def rnnprop(rule, problem, theta):
    lstm, m, v = network(rule), 0, 0
    for t in range(1, STEPS + 1):
        g = problem.grad(theta, t - 1)
        m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * g**2
        s = (v / (1 - 0.95**t)).sqrt() + 1e-8
        theta = theta - 0.1 * lstm(torch.stack([g / s, m / (1 - 0.95**t) / s], 1))[:, 0].tanh()
    return theta


def lstm_gac(rule, problem, theta):
    lstm = network(rule, averaged=2)
    for t in range(STEPS):
        theta = theta + 0.03 * lstm(problem.grad(theta, t)[:, None])[:, 0]
    return theta


def ntm_bfgs(rule, problem, theta):
    """The memory is kept as the list of what was written."""
    lstm, written, read = network(rule, averaged=2), [], torch.zeros_like(theta)
    for t in range(STEPS):
        o, r, *heads = lstm(torch.stack([problem.grad(theta, t), read], 1)).T
        theta, read = theta + 0.03 * o, sum((a * (b * r).mean() for a, b in written), 0 * r)
        written += zip(heads[:3], heads[3:], strict=True)
    return theta


@pytest.mark.parametrize(
    ("cls", "arguments", "oracle"),
    [
        (RNNprop, {}, rnnprop),
        (GlobalAveragingLSTM, {"p": None, "averaged": 2}, lstm_gac),
        (NTMBFGS, {"p": None, "averaged": 2}, ntm_bfgs),
    ],
)
def test_steps_and_meta_gradients_agree_with_the_oracle(problem, cls, arguments, oracle):
    torch.manual_seed(0)
    rule = cls(width=5, **arguments).double()
    rule.lstm.matrices()[-1].uniform_(-1, 1)
    ours = problem.run(rule, problem.starts, STEPS).params
    expected = torch.stack([oracle(rule, problem, start) for start in problem.starts])
    assert_close(ours, expected, rtol=0, atol=1e-12)
    assert_close(*(torch.autograd.grad(problem.loss(x).sum(), rule.lstm.weights) for x in (ours, expected)))


@pytest.mark.parametrize("cls", [CoordinatewiseLSTM, RNNprop, GlobalAveragingLSTM, NTMBFGS])
def test_an_untrained_rule_stands_still(problem, cls):
    assert torch.equal(problem.run(cls().double(), problem.starts, 3).params, problem.starts)


def test_rnnprop_ignores_the_scale_of_the_gradient(problem):
    rule = RNNprop(width=4, eps=1e-30).double()
    rule.lstm.matrices()[-1].uniform_(-1, 1)
    assert_close(*(problem.run(rule, problem.starts, STEPS, lambda g, c=c: c * g).params for c in (1, 1e6)))


def pair():
    return Grouped(rules={"wide*.weight": CoordinatewiseLSTM(width=4), "*": CoordinatewiseLSTM(width=4)})


@pytest.mark.parametrize("build", [lambda: RNNprop(width=4), pair], ids=["rnnprop", "pair"])
def test_the_kernel_replays_whole_windows(problem, build, monkeypatch):
    torch.manual_seed(0)
    rule, replay, replayed = build(), lstm_cpu.replay, []
    monkeypatch.setattr(lstm_cpu, "replay", lambda *arguments: replayed.append(len(arguments[2])) or replay(*arguments))
    for weights in rule.parameters():
        nn.init.normal_(weights, std=0.3)

    def meta_gradient(dtype):
        state = problem.run(rule.to(dtype), problem.starts.to(dtype), STEPS, torch.Tensor.detach)
        return torch.cat(torch.autograd.grad(problem.loss(state.params).sum(), list(rule.parameters())))

    fused, plain = meta_gradient(torch.float32), meta_gradient(torch.float64)
    assert (fused - plain).norm() < 1e-4 * plain.norm()
    assert replayed == [STEPS] * len(list(rule.parameters()))


def test_what_cannot_work_is_refused():
    with pytest.raises(UserError, match="2,001"):
        NTMBFGS().init(torch.zeros(1, 2001))
    with pytest.raises(UserError, match="5 of 4 units"):
        GlobalAveragingLSTM(width=4)


@pytest.mark.parametrize("p", [1.0, 10.0])
def test_the_preprocessings_own_derivatives_are_autograds(p):
    def derivatives(x):
        value = (log_and_sign(x.requires_grad_(), p) * torch.tensor([[2], [-3]])).sum()
        (first,) = torch.autograd.grad(value, x, create_graph=True)
        return value, first, *torch.autograd.grad(value, x, retain_graph=True), *torch.autograd.grad(first.sum(), x)

    x = torch.tensor([0, 1e-30, -1e-6, 4e-5, -5e-5, 0.2, -0.5, 7e3])
    torch.testing.assert_close(derivatives(x), derivatives(x.detach().double()), rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize("p", [1, 10.0, 80.0])
def test_the_fused_preprocessing_agrees_with_float64_at_every_scale(p):
    torch.manual_seed(0)
    scales = torch.cat([torch.logspace(-44, 37, 4000), torch.tensor([0, 1, torch.inf, torch.nan])])
    x = torch.stack([scales * torch.randn(4004), scales, 1 + 0.5 * torch.randn(4004)], 1).T
    exact = log_and_sign(x.double(), p)
    torch.testing.assert_close(log_and_sign(x, p).double(), exact, rtol=5e-7, atol=1e-40, equal_nan=True)
