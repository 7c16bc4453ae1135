import contextlib
import json

import pytest
import torch

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees import Layout
from metaopt.optimizers import SGD, Adam, CoordinatewiseLSTM
from metaopt.optimizers.mlp import PerParameterMLP
from metaopt.tasks import Quadratics, Task
from metaopt.training import PES, ESSingle, Lessons, Method, Trainer, Truncated
from metaopt.training.curriculum import Curriculum
from metaopt.training.imitation import Imitation
from metaopt.training.scaling import Scaled
from metaopt.training.unroll import unroll


def rate():
    return Method(SGD(lr=0.005, learn=("lr",)))


@pytest.mark.parametrize("estimator", [Truncated(), PES()])
def test_staggered_problems_are_at_all_stages_and_last_their_horizon(estimator):
    source = Trainer(updates=1, horizon=8, unroll=2, meta_batch=64, stagger=True).source(
        Quadratics(), rate(), estimator
    )
    steps = []
    for _ in range(12):
        source()
        steps.append(source.runs[0].state.step[:, 0])
    steps = torch.stack(steps[4:])
    assert all(set(line.tolist()) == {2, 4, 6, 8} for line in steps)
    assert torch.equal(steps[1:], steps[:-1] % 8 + 2)


def test_random_horizons_are_log_uniform_and_known_to_the_rule():
    trainer = Trainer(updates=1, horizon=1600, unroll=1, meta_batch=2000, shortest_horizon=100)
    source = trainer.source(Quadratics(2), rate())
    source()
    horizons = source.runs[0].state.horizon.float()
    assert horizons.min() >= 100 and horizons.max() <= 1600 and horizons.median() == pytest.approx(400, rel=0.1)


@pytest.mark.parametrize("of", ["weight", "problem"])
def test_scaling_keeps_the_loss_and_scales_the_gradient(of):
    plain, draws = Quadratics(), Draws.of(0, "test", range(3))
    scaled = Scaled(plain, 3.0, of)
    runs = [Method(SGD()).begin(task, task.sample(draws, "train"), 1, copies=2) for task in (plain, scaled)]
    at = runs[1].state.params, {}, scaled.batch(runs[1].problems, 0)
    torch.testing.assert_close(scaled.loss(*at)[0], plain.loss(runs[0].state.params, {}, runs[0].problems.data)[0])
    torch.testing.assert_close(scaled.gradient(*at)[1], Task.gradient(scaled, *at)[1])
    factors = (runs[0].state.params / runs[1].state.params).log()
    assert 0.5 < factors.abs().max() <= 3 and (factors.std(1).max() < 1e-5) == (of == "problem")


def test_vanishing_shrinks_the_steps_of_the_body_but_not_the_objectives_gradient():
    plain, method = Quadratics(4), Method(SGD(lr=1.0))
    plain.layout = Layout({"body": (3,), "head": (1,)}, head=("head",))
    task = Scaled(plain, 0.0, "weight", vanishing=2.0)
    run = method.begin(task, task.sample(Draws.of(0, "test", range(300)), "train"), 100, copies=2)

    def depths(taken):
        (step,) = unroll(task, method.rule, run._replace(state=run.state._replace(step=run.state.step + taken)), 1)
        torch.testing.assert_close(step.grad, plain.gradient(step.params, {}, run.problems.data)[1])
        return (step.grad / (step.params - step.after.state.params)).log()

    first = depths(0)
    shrunk = first[first[:, 0] > 0.1]
    assert len(shrunk) == pytest.approx(200, abs=50) and 0.79 < shrunk[:, :3].min() < shrunk.max() < 2.01
    torch.testing.assert_close(
        [first[:, 3], depths(25), depths(60)], [0 * first[:, 3], first / 2, 0 * first], atol=0.01, rtol=0
    )


def test_imitation_finds_the_teachers_rate(tmp_path):
    method, teacher = rate(), Imitation(SGD(lr=0.01))
    Trainer(updates=60, horizon=4, unroll=2).fit(Quadratics(), method, Adam(lr=0.1, decay="linear"), tmp_path, teacher)
    assert method.rule.current().lr.item() == pytest.approx(0.01, rel=0.03)


def test_a_mixture_takes_turns_and_imitates_its_share():
    lessons = Lessons(mixture=[Quadratics(n) for n in (2, 3, 4)], imitation=0.25, teacher=Adam())
    source = Trainer(updates=1, horizon=1).source(Quadratics(), rate(), lessons=lessons)
    for _ in range(300):
        source()
    counts = torch.tensor([[member.batches for member in group] for group in source.members])
    assert counts.sum(0).tolist() == [100] * 3 and 55 < counts[1].sum() < 95


def test_the_curriculum_advances_after_gains_and_stops_without():
    curriculum = Curriculum([10, 20, 40, 80])
    verdicts = [curriculum.judge(x) for x in (True, False, True, False, False, False, False)]
    assert verdicts == ["stay", "stay", "stay", "advance", "stay", "stay", "stop"]
    assert (curriculum.horizon, curriculum.next_horizon) == (20, 40)


def test_training_follows_the_curriculum(tmp_path):
    trainer = Trainer(updates=120, horizon=2, unroll=2, curriculum=(4, 8), validate_every=2, meta_batch=4)
    trainer.fit(Quadratics(), rate(), Adam(lr=0.2), tmp_path)
    horizons = [json.loads(line)["horizon"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert horizons == sorted(horizons) and {2, 4} <= set(horizons)


@pytest.mark.parametrize(
    ("rule", "estimator", "plan"),
    [
        (PerParameterMLP, ESSingle(normalize=True), {"shortest_horizon": 2}),
        (CoordinatewiseLSTM, Truncated(), {"stagger": True}),
        (PerParameterMLP, PES(), {"curriculum": (8, 10)}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(rule, estimator, plan, tmp_path):
    lessons = Lessons(mixture=[Quadratics(3), Quadratics(5)], scaling=1.0, imitation=0.3, teacher=Adam(lr=0.01))
    trainer = Trainer(
        updates=16, horizon=6, unroll=2, meta_batch=3, validate_every=2, log_every=1, save_seconds=0, **plan
    )

    def fit(folder, stop_at=None):
        def log(line):
            if line["update"] == stop_at:
                raise InterruptedError

        torch.manual_seed(0)
        method = Method(rule())
        with contextlib.suppress(InterruptedError):
            trainer.fit(Quadratics(), method, Adam(lr=0.01), folder, estimator, log, lessons=lessons)
        return method.state_dict()

    partway = fit(tmp_path / "broken", stop_at=9)
    whole = fit(tmp_path / "whole")
    torch.testing.assert_close(fit(tmp_path / "broken"), whole, rtol=0, atol=0)
    assert any(not torch.equal(partway[name], whole[name]) for name in whole)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"stagger": True, "unroll": 30}, "divisor"),
        ({"shortest_horizon": 200}, "Lower it"),
        ({"curriculum": (50,)}, "must rise"),
    ],
)
def test_clashing_settings_are_refused(plan, cause):
    with pytest.raises(UserError, match=cause):
        Trainer(updates=1, **plan).source(Quadratics(), rate())
