import pytest
import torch
from torch.testing import assert_close

from metaopt.errors import UserError
from metaopt.optimizers import MetaSGD


def test_one_step_and_its_meta_gradient_match_the_closed_form(problem):
    rule = MetaSGD(initial_rate=0.25).double()
    rule.bind(problem.layout)
    grad, after = problem.grad(problem.starts, 0), problem.run(rule, problem.starts, 1).params
    assert_close(after, problem.starts - 0.25 * grad)
    problem.loss(after, 1).sum().backward()
    assert_close(rule.rates.grad, -(grad * problem.grad(after, 1)).sum(0))


def test_rates_load_into_a_bound_rule_and_fit_no_other_network(problem):
    saved, loaded = MetaSGD(initial_rate=0.25), MetaSGD()
    saved.bind(problem.layout)
    loaded.bind(problem.layout)
    loaded.load_state_dict(saved.state_dict())
    loaded.bind(problem.layout)
    assert torch.equal(loaded.rates, torch.full((14,), 0.25))
    with pytest.raises(UserError, match="14 weights"):
        loaded.init(torch.zeros(1, 5))


def test_the_initial_rate_is_not_learned_apart():
    with pytest.raises(UserError, match="always learns"):
        MetaSGD(learn=("initial_rate",))
