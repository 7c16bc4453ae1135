"""Tuning and comparisons, against torch.optim in a loop and closed forms."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import vector_to_parameters

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees import MLP, Layout
from metaopt.optimizers import RULES, SGD, SWATS, Adam, Momentum, Nesterov, Newton, RMSprop
from metaopt.tasks import MNIST, Quadratics, Surface, Task
from metaopt.training import Exam, Looped, Method, Start, compare, on_each_step, tune

BUILT_IN = {name for name, kind in RULES.items() if kind.__module__.startswith("metaopt.")}


class Bowl(Task):
    """c·θ²/2 from θ = 1. SGD's best rate is 1/c."""

    layout, dtype = Layout({"theta": (1,)}), torch.float64

    def __init__(self, curvature):
        self.curvature = curvature

    def initial_params(self, draws):
        return torch.ones(len(draws), 1, dtype=self.dtype)

    def loss(self, params, buffers, batch):
        return self.curvature * params[:, 0] ** 2 / 2, buffers


@pytest.fixture
def exam():
    return Exam(Quadratics(4).to("cpu", torch.float64), "test", problems=3, steps=8)


def test_curves_may_come_from_the_first_problems_alone(exam, monkeypatch):
    monkeypatch.setattr(Quadratics, "rows_at_once", 1)
    method = Method(SGD(lr=0.1))
    whole, brief = (replace(exam, curve_problems=x)(method, detailed=True) for x in (None, 2))
    torch.testing.assert_close(brief.metrics, whole.metrics)
    torch.testing.assert_close(brief.curves["loss"], whole.curves["loss"][:2])


def problems_of(exam):
    problems = exam.task.sample(Draws.of(exam.seed, f"{exam.purpose}/{exam.split}", range(exam.problems)), exam.split)
    return problems, Start()(exam.task, problems)[0]


def torch_loop(exam, make):
    """Each quadratic's final loss and mean loss."""
    (problems, starts), results = problems_of(exam), []
    for matrix, target, start in zip(problems.data["W"], problems.data["y"], starts, strict=True):
        theta = start.clone().requires_grad_()

        def closure(theta=theta, matrix=matrix, target=target):
            theta.grad, loss = None, (matrix @ theta - target).square().sum()
            loss.backward()
            return loss.detach()

        optimizer = make([theta])
        losses = torch.stack([optimizer.step(closure) for _ in range(exam.steps)])
        results.append(torch.stack([closure(), losses.mean()]))
    return torch.stack(results).T


@pytest.mark.parametrize(
    ("rule", "make"),
    [
        (SGD(), torch.optim.SGD),
        (Nesterov(), partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
        (RMSprop(), torch.optim.RMSprop),
        (Adam(), torch.optim.Adam),
    ],
)
def test_tuning_equals_a_torch_loop(exam, rule, make):
    tuning = tune(exam, Method(rule))
    expected = torch.stack([torch_loop(exam, partial(make, **setting)).mean(1) for setting in tuning.settings]).T
    for criterion, values in zip(("final_loss", "mean_loss"), expected, strict=True):
        assert tuning.values[criterion] == pytest.approx(values.tolist(), rel=1e-6)
        assert tuning.best(criterion) == tuning.settings[values.argmin()]


def test_a_narrow_first_span_widens_only_when_it_must():
    def tried(best):
        return list(tune(Exam(Bowl(1 / best), "test", 1, 2), Method(SGD()), rates=(0.001, 0.01)).by_rate("final_loss"))

    assert tried(0.003) == [0.001, 0.003, 0.01]
    assert tried(0.1) == [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]


@pytest.mark.parametrize("per_decade", [1, 2, 5])
@pytest.mark.parametrize("best", [1e-9, 1e-4, 0.1, 100, 1e6])
def test_the_grid_widens_until_the_best_is_inside(best, per_decade):
    tuning = tune(Exam(Bowl(1 / best), "test", 1, steps=40 if best < 1e-4 else 2), Method(SGD()), None, per_decade)
    rates = list(tuning.by_rate("final_loss"))
    assert tuning.best("final_loss") == tuning.best("mean_loss") == {"lr": best}
    assert rates[0] < best < rates[-1] and len(rates) == len(tuning.settings)


@pytest.mark.parametrize(("curvature", "diverged"), [(0.0, 0), (math.nan, 2)])
def test_tuning_ends_when_no_rate_is_better(curvature, diverged):
    assert compare(Exam(Bowl(curvature), "test", 2, 2), {"sgd": Method(SGD())}).scores["sgd"]["diverged"] == diverged


@pytest.mark.parametrize("name", ["quadratics", "mnist", "episodes"])
def test_a_diverged_row_spoils_no_other(tmp_path, write_digits, make_episodes, name):
    write_digits(tmp_path)
    mnist = MNIST(partial(MLP, activation="relu"), data_dir=tmp_path)
    exam = Exam({"quadratics": Quadratics(), "mnist": mnist, "episodes": make_episodes()}[name], "test", 2, steps=3)
    together = exam(Method(Momentum()), [{"lr": 0.01}, {"lr": 1e38}, {"lr": 0.02}]).metrics
    assert not together["mean_loss"][:, 1].isfinite().any()
    for column, rate in (0, 0.01), (2, 0.02):
        for metric, alone in exam(Method(Momentum(lr=rate))).metrics.items():
            torch.testing.assert_close(together[metric][:, column], alone[:, 0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", sorted(BUILT_IN - {"grouped", "newton", "ntm_bfgs", "orthogonal_momentum"}))
def test_stepping_in_place_changes_neither_the_scores_nor_the_start(tmp_path, write_digits, seeded_torch, name):
    """A callback may keep the states that it sees, so none is overwritten while one watches."""
    write_digits(tmp_path)
    exam = Exam(MNIST(partial(MLP, width=320, init_std=0.3), 16, data_dir=tmp_path), "test", 1, steps=4)
    method, grid, seen = Method(RULES[name](), Start(learned=True)), [{"lr": 0.001}, {"lr": 0.01}], []
    method.bind(exam.task)
    for settings in grid, None:
        found = exam(method, settings, detailed=True)
        with on_each_step(lambda _, step: seen.append(step.params)):
            torch.testing.assert_close(
                exam(method, settings, detailed=True), found, rtol=1e-4, atol=1e-6, equal_nan=True
            )
        assert torch.equal(seen[-4][0], seen[0][0])


def test_a_grid_that_runs_in_turns_keeps_its_order(exam, monkeypatch):
    whole = tune(exam, Method(Momentum()), {"momentum": [0.0, 0.5]})
    monkeypatch.setattr(Quadratics, "rows_at_once", 5)
    assert tune(exam, Method(Momentum()), {"momentum": [0.0, 0.5]}).values["final_loss"] == pytest.approx(
        whole.values["final_loss"]
    )


def test_scores_are_tuned_on_other_problems_and_for_each_criterion(exam):
    solvers = {"newton": Method(Newton()), "nesterov": Method(Nesterov())}
    exam = Exam(exam.task, "test", problems=3, steps=30)
    scores = compare(exam, solvers, tuned=["nesterov"], tuning_problems=5, per_decade=6).scores
    practice = tune(Exam(exam.task, "validation", 5, 30, purpose="tune"), solvers["nesterov"], per_decade=6)
    score, make = scores["nesterov"], partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    assert [score["lr"], score["mean_loss_lr"]] == [practice.best(x)["lr"] for x in ("final_loss", "mean_loss")]
    final, mean = (torch_loop(exam, partial(make, lr=score[key]))[n] for n, key in enumerate(["lr", "mean_loss_lr"]))
    expected = {"final_loss": final.mean(), "mean_loss": mean.mean(), "ci95": 1.96 * final.std() / 3**0.5}
    expected |= {"gap": expected["final_loss"], "gap_ci95": expected["ci95"]}  # Newton ends at 0.
    assert {key: score[key] for key in expected} == pytest.approx({key: x.item() for key, x in expected.items()})


@pytest.mark.parametrize("arguments", [{"max_iter": 1}, {"max_iter": 2, "line_search_fn": "strong_wolfe"}])
def test_lbfgs_equals_its_own_loop(arguments):
    exam = Exam(Quadratics(8).to("cpu", torch.float64), "test", problems=2, steps=3)
    score = compare(exam, {"lbfgs": Looped(torch.optim.LBFGS, **arguments)}, tuning_problems=1, per_decade=1).scores[
        "lbfgs"
    ]
    final, _ = torch_loop(exam, partial(torch.optim.LBFGS, lr=score["lr"], **arguments))
    assert score["final_loss"] == pytest.approx(final.mean().item())


def test_lbfgs_that_overflows_counts_as_diverged():
    exam = Exam(Surface("rosenbrock"), "test", problems=2, steps=10)
    loss = exam(Looped(torch.optim.LBFGS), [{"lr": 1e30}, {"lr": 0.5}]).metrics["final_loss"]
    assert not loss[:, 0].isfinite().any() and (loss[:, 1] < 1e-3).all()


def test_both_kinds_of_adam_see_the_batches_of_a_torch_loop(tmp_path, write_digits):
    write_digits(tmp_path)
    exam = Exam(MNIST(batch_size=8, data_dir=tmp_path).to("cpu", torch.float64), "test", problems=2, steps=4)
    (problems, starts), network, expected = problems_of(exam), MLP((4, 4), 10).double(), []
    vector_to_parameters(starts[1], network.parameters())
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1)
    for step in range(5):
        inputs, labels, _ = exam.task.batch(problems, step)
        optimizer.zero_grad()
        expected.append(cross_entropy(network(inputs[1]), labels[1]))
        expected[-1].backward()
        optimizer.step()
    for solver in Method(Adam()), Looped(torch.optim.Adam):
        curves = exam(solver, [{"lr": 0.5}, {"lr": 0.1}], detailed=True).curves
        torch.testing.assert_close(curves["loss"][1, 1], torch.stack(expected))


def test_other_hyperparameters_reach_rules_and_torch_optimizers_alike(exam):
    solvers = {"rule": Method(Momentum()), "torch": Looped(torch.optim.SGD), "adam": Method(Adam())}
    scores = compare(exam, solvers, tuning_problems=2, others={"momentum": [0.0, 0.6]}).scores
    assert scores["rule"]["tuned"] == scores["torch"]["tuned"] == {"momentum": 0.6}
    assert scores["torch"]["gap"] == pytest.approx(0, abs=1e-8)
    assert "tuned" not in scores["adam"]


@pytest.mark.parametrize(
    ("solver", "others", "message"),
    [
        (Method(Adam()), {"momentum": [0.5]}, "No compared optimizer has 'momentum'"),
        (Method(Adam()), {"beta1": [1.5]}, "adam cannot take beta1=1.5 from the values to tune over"),
        (Method(Adam()), {"lr": [0.1]}, "Rates are always tuned"),
        (Looped(torch.optim.LBFGS), {"weight_decay": [0.1]}, "No compared optimizer has 'weight_decay'"),
        (Looped(torch.optim.SGD), {"momentum": [-1.0]}, "SGD cannot be built.*momentum"),
        (Looped(torch.optim.SGD, moment=0.9), {}, "SGD cannot be built.*moment"),
    ],
)
def test_bad_settings_are_refused(exam, solver, others, message):
    with pytest.raises(UserError, match=message):
        compare(exam, {"it": solver}, others=others)


def test_swats_reports_when_and_at_what_rate_it_switched():
    exam = Exam(Quadratics(4).to("cpu", torch.float64), "test", problems=6, steps=30)
    (problems, starts), switches = problems_of(exam), []
    for matrix, target, theta in zip(problems.data["W"], problems.data["y"][:, 0], starts, strict=True):
        m = v = average = 0
        for t in range(1, exam.steps + 1):  # Algorithm 1 of Keskar & Socher, with the relative test.
            grad = 2 * matrix.T @ (matrix @ theta - target)
            m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
            step = -0.1 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (v.sqrt() + 1e-9)
            theta, gamma = theta + step, step @ step / -(step @ grad)
            average = 0.999 * average + 0.001 * gamma
            if t > 1 and abs((estimate := average / (1 - 0.999**t)) - gamma) < 0.1 * estimate:
                switches.append([t, estimate])
                break
    score = compare(exam, {"swats": Method(SWATS(lr=0.1, tolerance=0.1))}, tuned=[]).scores["swats"]
    assert 0 < len(switches) < 6 and score["switched"] == pytest.approx(len(switches) / 6)
    assert [score["switch_step"], score["switch_rate"]] == pytest.approx(torch.tensor(switches).mean(0).tolist())
