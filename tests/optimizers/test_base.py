"""The pieces that combine with any rule, and what all rules share."""

import math
from functools import partial

import pydantic
import pytest
import torch
from torch import optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, PolynomialLR
from torch.testing import assert_close

from metaopt import optimizers as rules
from metaopt.arguments import checked_fields
from metaopt.errors import UserError
from metaopt.optimizers.adapter import TorchOptimizer

STEPS = 30
close = partial(assert_close, rtol=0, atol=1e-11)
PAIRS = {
    "sgd": (rules.SGD, optim.SGD),
    "nesterov": (rules.Nesterov, partial(optim.SGD, momentum=0.9, nesterov=True)),
    "adagrad": (rules.Adagrad, optim.Adagrad),
    "rmsprop": (rules.RMSprop, optim.RMSprop),
    "adadelta": (rules.Adadelta, optim.Adadelta),
    "adam": (rules.Adam, optim.Adam),
    "radam": (rules.RAdam, optim.RAdam),
}
PIECES = {
    "warmup": ({"warmup": 10}, {"schedule": partial(LinearLR, start_factor=0.1, total_iters=9)}),
    "linear": ({"decay": "linear"}, {"schedule": partial(LinearLR, start_factor=1, end_factor=0, total_iters=STEPS)}),
    "quadratic": ({"decay": "quadratic"}, {"schedule": partial(PolynomialLR, total_iters=STEPS, power=2)}),
    "cosine": ({"decay": "cosine"}, {"schedule": partial(CosineAnnealingLR, T_max=STEPS)}),
    "trapezoid": (
        {"warmup": 5, "decay": "linear", "decay_share": 0.2},
        {"schedule": partial(LambdaLR, lr_lambda=lambda step: min((step + 1) / 5, 1, (STEPS - step) / 6))},
    ),
    "clip_value": ({"clip_value": 0.3}, {"clip": partial(clip_grad_value_, clip_value=0.3)}),
    "clip_norm": ({"clip_norm": 1.8}, {"clip": partial(clip_grad_norm_, max_norm=1.8)}),
}
pieces = pytest.mark.parametrize(("ours", "theirs"), PIECES.values(), ids=PIECES)


def final(problem, rule):
    return problem.run(rule, problem.starts, STEPS).params[0]


@pytest.mark.parametrize(("rule", "reference"), PAIRS.values(), ids=PAIRS)
def test_l2_is_torchs_weight_decay(problem, rule, reference):
    close(final(problem, rule(l2=0.3)), problem.run_torch(partial(reference, weight_decay=0.3), STEPS))


@pytest.mark.parametrize("name", ["adam", "radam"])
def test_weight_decay_is_decoupled_and_follows_the_schedule(problem, name):
    rule, reference = PAIRS[name]
    reference = partial(reference, weight_decay=0.3, decoupled_weight_decay=True)
    expected = problem.run_torch(reference, STEPS, **PIECES["cosine"][1])
    close(final(problem, rule(weight_decay=0.3, decay="cosine")), expected)


@pieces
def test_a_piece_matches_torchs(problem, ours, theirs):
    expected = problem.run_torch(partial(optim.Adam, lr=0.05, weight_decay=0.1), STEPS, **theirs)
    close(final(problem, rules.Adam(lr=0.05, l2=0.1, **ours)), expected)


@pieces
def test_a_piece_matches_torchs_around_a_learned_rule(problem, learned, ours, theirs):
    expected = problem.run_torch(partial(TorchOptimizer, rule=learned()), STEPS, **theirs)
    close(final(problem, learned(**ours)), expected)
    assert (expected - final(problem, learned())).norm() > 1e-5


def test_both_weight_decays_combine_with_a_learned_rule(problem, learned):
    plain = learned()
    state = plain.init(problem.starts, problem.layout)
    for step in range(STEPS):
        grad = problem.grad(state.params, step) + 0.3 * state.params
        state = plain(state._replace(params=0.99 * state.params), grad)
    close(final(problem, learned(l2=0.3, weight_decay=0.01)), state.params[0])


@pytest.mark.parametrize(
    ("warmup", "factor"),
    [("untuned_linear", lambda t: min(1, t / 20)), ("untuned_exponential", lambda t: 1 - math.exp(-t / 10))],
)
def test_untuned_warmups_follow_beta2(problem, warmup, factor):
    schedule = partial(LambdaLR, lr_lambda=lambda step: factor(step + 1))
    expected = problem.run_torch(partial(optim.Adam, betas=(0.9, 0.9)), STEPS, schedule)
    close(final(problem, rules.Adam(beta2=0.9, warmup=warmup)), expected)


def test_lion_says_why_it_has_no_derivative(problem):
    start = problem.starts.clone().requires_grad_()
    problem.run(rules.Lion(lr=0.1), start, 5).params.sum().backward()
    assert torch.equal(start.grad, torch.ones_like(start))  # Nothing came through the gradients.
    assert "sign" in rules.Lion().no_derivative
    assert not rules.Adam().no_derivative


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rules.Lion(learn=("beta1",)), "sign"),
        (lambda: rules.SWATS(learn=("tolerance",)), "no derivative"),
        (lambda: rules.RAdam(learn=("threshold",)), "no derivative"),
        (lambda: rules.Adam(learn=("l2",)), "from 0"),
        (lambda: rules.Adam(learn=("rate",)), "Choose from: lr"),
        (lambda: rules.SGD(warmup="untuned_linear"), "beta2"),
        (lambda: rules.SGD(decay="cosine").init(torch.zeros(1, 2)), "horizon"),
    ],
)
def test_refusals_name_their_cause(build, message):
    with pytest.raises(UserError, match=message):
        build()


@pytest.mark.parametrize("arguments", [{"lr": -1}, {"lr": math.nan}, {"beta1": 1}, {"betas": 0.9}, {"decay": "cos"}])
def test_bad_arguments_fail_at_construction(arguments):
    with pytest.raises(pydantic.ValidationError, match=next(iter(arguments))):
        rules.Adam(**arguments)


def test_replace_overrides_a_learned_value_and_shares_the_rest():
    rule = rules.Adam(learn=("lr", "beta1"))
    view = rule.replace(lr=0.5)
    assert (view.current().lr, view.learn) == (0.5, ("beta1",))
    assert (rule.lr, rule.learn) == (1e-3, ("lr", "beta1"))
    assert view.learned["beta1"] is rule.learned["beta1"]


def test_repr_is_the_call_that_builds_the_rule():
    assert repr(rules.AdamW()) == "AdamW()"
    assert repr(rules.Adam(lr=0.1, learn=("lr",))) == "Adam(lr=0.1, learn=('lr',))"
    assert repr(rules.CoordinatewiseLSTM(width=4)) == "CoordinatewiseLSTM(width=4)"
    assert repr(rules.Grouped(rules={"*": rules.SGD(lr=0.1)})) == "Grouped(rules={'*': SGD(lr=0.1)})"
    assert "tensor" in repr(rules.SGD().replace(lr=torch.ones(2, 1)))


def test_a_default_that_would_be_ignored_is_refused():
    class Undecorated(rules.Adam):
        beta1: float = 0.5

    @checked_fields
    class Unannotated(rules.Adam):
        lr = 0.5

    for kind in Undecorated, Unannotated:
        with pytest.raises(UserError, match=r"= 0\.5 would be ignored"):
            kind()
