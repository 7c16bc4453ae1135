"""`Trainer.fit` from Python: what it goes on with, and what it refuses."""

import pytest
import torch
from torch import nn

import metaopt
from metaopt.errors import UserError
from metaopt.learners import ProtoNet
from metaopt.optimizees import MLP
from metaopt.optimizers import SGD, Adam
from metaopt.tasks import DatasetEpisodes, Function, Quadratics
from metaopt.training import Checkpoint, Exam, Lessons, Looped, Method, Start, Trainer, Truncated, checkpoints, compare

pytestmark = pytest.mark.usefixtures("seeded_torch")


def fit(folder, rule=SGD, dimension=3, task=None, meta_lr=0.01, estimator=None, lessons=None, **plan):
    method = Method(rule(lr=0.01, learn=("lr",)))
    trainer = Trainer(**{"updates": 2, "horizon": 3, "validation_tasks": 1} | plan)
    standing = trainer.fit(task or Quadratics(dimension), method, Adam(lr=meta_lr), folder, estimator, lessons=lessons)
    return standing.updates, method.rule.current().lr.item()


def test_a_larger_budget_takes_a_finished_run_as_far_as_an_unbroken_one(tmp_path):
    first = fit(tmp_path / "a")
    assert fit(tmp_path / "a") == fit(tmp_path / "a", updates=1) == first
    assert fit(tmp_path / "a", updates=5, log_every=1) == fit(tmp_path / "b", updates=5) != first


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"rule": Adam}, "model.rule.name=sgd"),
        ({"dimension": 4}, r"model.layout.theta=\[3\]"),
        ({"meta_lr": 0.1}, "meta_optimizer.lr=0.01"),
        ({"estimator": Truncated(weights="last")}, "estimator.weights=uniform"),
        ({"lessons": Lessons(mixture=[Quadratics(5)])}, "lessons.mixture"),
        ({"seed": 1}, "trainer.seed=0"),
    ],
)
def test_another_experiment_cannot_take_up_a_folder(tmp_path, change, name):
    fit(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=name):
        fit(tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_another_loss_function_cannot_take_up_a_folder(tmp_path):
    fit(tmp_path, task=Function(lambda x: x.square().sum(), lambda: torch.randn(3)))
    fit(tmp_path, task=Function(lambda x: (x * x).sum(), lambda: torch.randn(3)))
    with pytest.raises(UserError, match="fixed_problem"):
        fit(tmp_path, task=Function(lambda x: x.abs().sum(), lambda: torch.randn(3)))


@pytest.mark.parametrize(
    "batch", [lambda problems, step: torch.tensor(step), lambda problems, step: problems.draws.normal(1)]
)
def test_staggering_refuses_batches_that_it_would_change(tmp_path, batch):
    (task := Quadratics()).batch = batch
    with pytest.raises(UserError, match="drawn at random"):
        fit(tmp_path, task=task, stagger=True, unroll=1)


def test_a_checkpoint_without_a_setting_goes_on_with_the_same_model(tmp_path):
    first, last = fit(tmp_path), Checkpoint.read(tmp_path / "last.safetensors")
    del last.contents["resume"]["setting"]
    checkpoints.save(last.path, last.model(Quadratics(3)), resume=last.contents["resume"])
    with pytest.raises(UserError, match="name=sgd"):
        fit(tmp_path, rule=Adam)
    assert fit(tmp_path) == first


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit("~/run")
    assert (tmp_path / "run" / "best.safetensors").exists()


def test_a_loaded_rule_is_trained_further_once_it_is_thawed(tmp_path):
    rule, trainer = metaopt.load("universal"), Trainer(updates=1, horizon=2, validation_tasks=1)
    with pytest.raises(UserError, match="requires_grad_"):
        trainer.fit(Quadratics(), Method(rule), Adam(), tmp_path)
    trainer.fit(Quadratics(), Method(rule.requires_grad_()), Adam(), tmp_path)
    assert not rule.head.equal(metaopt.load("universal").head)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: Trainer(updates=1).fit(Quadratics(), SGD(), Adam(), folder), r"Method\(rule\)"),
        (lambda folder: compare(Exam(Quadratics(), "test", 1, 1), {"sgd": SGD()}), r"Method\(rule\)"),
        (lambda folder: Trainer(updates=1).fit(Quadratics(), Method(SGD()), torch.optim.Adam, folder), "one of"),
        (lambda folder: Trainer(updates=1).fit(Quadratics(), Looped(torch.optim.Adam), Adam(), folder), "not trained"),
        (lambda folder: Exam(Quadratics(), "val", 1, 1), "train, validation, test"),
    ],
)
def test_the_wrong_kind_of_argument_is_named(tmp_path, call, message):
    with pytest.raises(UserError, match=message):
        call(tmp_path)


def episodes(network):
    return DatasetEpisodes([(torch.full((4,), n / 60), n % 10) for n in range(60)], network=network, ways=2, queries=1)


@pytest.mark.parametrize("model", [ProtoNet, lambda: Method(SGD(), Start(learned=True))])
def test_trained_weights_need_their_own_network_and_its_frozen_weights(tmp_path, model):
    def network(width=3):
        return nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, width), nn.Linear(width, 2))

    own, model = network(), model()
    Trainer(updates=1, horizon=1, validation_tasks=1).fit(episodes(own), model, Adam(), tmp_path)
    Checkpoint.read(tmp_path).model(episodes(own.double()))
    with pytest.raises(UserError, match="other frozen weights"):
        Checkpoint.read(tmp_path).model(episodes(network()))
    with pytest.raises(UserError, match="network that it was trained on"):
        model.bind(episodes(network(width=5)))


def test_a_pretrained_start_is_never_a_random_one():
    trained, method = MLP((4,), 2), Method(SGD(), Start(pretrained=True))
    with pytest.raises(UserError, match="still random"):
        compare(Exam(episodes(MLP), "test", 1, 1), {"finetune": method})
    method = Method(SGD(), Start(pretrained=True))
    compare(Exam(episodes(lambda *_: trained), "test", 1, 1), {"finetune": method}, tuned=[])
    assert method.start.weights.params[0].equal(nn.utils.parameters_to_vector(trained.parameters()))
