from functools import partial

import pytest
import torch
from torch import optim
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.testing import assert_close

from metaopt.errors import UserError
from metaopt.optimizers import SGD, SWATS, Adam, AdamW, Grouped, Lion, MetaSGD, Newton, ScheduleFree

close = partial(assert_close, rtol=0, atol=1e-12)


def test_a_tensor_takes_the_first_pattern_that_fits(problem):
    def reference(weights):
        groups = [{"params": weights[1:2], "lr": 0.1, "weight_decay": 0}, {"params": weights[::2]}]
        return optim.AdamW(groups, lr=0.01)

    rule = Grouped(rules={"*.bias": Adam(lr=0.2), "*": AdamW(lr=0.02)}, lr=0.5, decay="cosine")
    expected = problem.run_torch(reference, 20, partial(CosineAnnealingLR, T_max=20))
    close(problem.run(rule, problem.starts, 20).params[0], expected)


def test_a_tensor_that_fits_no_pattern_stays(problem):
    rule = Grouped(rules={"tall.*": SGD(lr=0.1)}, weight_decay=0.01)
    expected = problem.run_torch(lambda weights: optim.SGD(weights[2:], lr=0.1, weight_decay=0.1), 20)
    close(problem.run(rule, problem.starts, 20).params[0], expected)


@pytest.mark.parametrize(
    "member", [ScheduleFree(), SWATS(tolerance=0.1), Newton(lr=0.1), Adam(decay="linear")], ids=repr
)
def test_one_member_for_everything_is_that_member(problem, member):
    rule = Grouped(rules={"*": member})
    ours, alone = (problem.run(each, problem.starts, 20) for each in (rule, member))
    close(rule.solution(ours), member.solution(alone))
    close(rule.observe(ours), member.observe(alone), equal_nan=True)


def test_newton_gets_its_own_block_of_the_hessian(problem):
    own, start = [*range(6), *range(8, 14)], problem.starts[0]
    step = torch.linalg.solve(problem.hessian(start, 0)[own][:, own], problem.grad(start, 0)[own])
    close(problem.run(Grouped(rules={"*.weight": Newton()}), problem.starts, 1).params[0, own], start[own] - step)


def test_members_are_bound_and_meta_learned(problem, learned):
    members = {"wide.weight": learned(), "wide.bias": SGD(learn=("lr",)), "tall.*": MetaSGD()}
    rule = Grouped(rules=members).double()
    rule.bind(problem.layout)
    problem.loss(problem.run(rule, problem.starts, 4).params).sum().backward()
    assert [bool(weight.grad.any()) for weight in rule.parameters()] == [True] * 3
    assert members["tall.*"].rates.shape == (6,)
    assert not rule.tunable


def test_it_inherits_its_members_refusals(problem):
    assert Grouped(rules={"a": SGD(), "b": Lion()}).no_derivative == Lion().no_derivative
    with pytest.raises(UserError, match="horizon"):
        Grouped(rules={"*": SGD(decay="linear")}).init(problem.starts, problem.layout)
    with pytest.raises(UserError, match=r"'head.*wide\.weight"):
        Grouped(rules={"head.*": SGD()}).init(problem.starts, problem.layout)
