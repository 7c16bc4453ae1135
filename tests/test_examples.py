"""The scripts in examples/, and the commands of docs/extending.md, on small budgets."""

import json
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from metaopt.cli import job
from metaopt.cli.main import main
from metaopt.optimizers import RULES, SGD
from metaopt.reporting import saving
from metaopt.tasks import Quadratics
from metaopt.training import Method, Trainer, Truncated

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("seeded_torch")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for module in job, saving:
        monkeypatch.setattr(module, "draw", lambda folder: [])
    yield
    forget_examples()


def forget_examples():
    """As in a new process."""
    RULES.pop("softsign", None)
    for name in "examples", "examples.own_rule":
        sys.modules.pop(name, None)


def example(name):
    return import_module(f"examples.{name}")


def test_a_dataset_trains_an_optimizer_that_moves_to_another_and_is_reported():
    scores = example("own_dataset").main(updates=40)
    assert scores["lstm"]["final_loss"] < 1 and scores["adam"]["held_out_accuracy"] > 0.6  # Chance is 1.1 and 1/3.
    moved = example("another_dataset").main()
    assert moved["lstm"]["diverged"] == 0 and moved["adam"]["held_out_accuracy"] > 0.6
    assert main(["report", "outputs/own_dataset"]) == 0
    assert f"{scores['adam']['final_loss']:.2f}"[:3] in Path("outputs/own_dataset/report.csv").read_text()


def test_a_recurrent_network_learns_episodes():
    assert all(score["accuracy"] > 0.5 for score in example("own_network").main(updates=20).values())


def test_a_loss_function_is_minimised():
    assert all(score["final_loss"] < 0.2 for score in example("own_loss").main().values())  # It starts near 2.


def test_maml_beats_training_from_scratch_on_sinusoids():
    scores = example("sinusoid").main(updates=150)
    assert scores["maml"]["final_loss"] < 0.8 * scores["from scratch"]["final_loss"]


def test_a_rule_is_tuned_learned_and_loaded():
    scores, weights = example("own_rule").main(updates=40)
    assert scores["learned"]["lr"] != pytest.approx(0.1) and (weights < 1).all()
    assert max(scores[name]["final_loss"] for name in ("learned", "tuned")) < scores["adam"]["final_loss"]


def test_an_estimator_equals_the_built_in_one_with_its_weights():
    def gradient(estimator):
        method = Method(SGD(lr=0.01, learn=("lr",)))
        return Trainer(updates=1, horizon=3).source(Quadratics(), method, estimator)().values[0]

    expected = 1.75 * gradient(Truncated(weights=[0.25, 0.5, 1], second_order=True))
    torch.testing.assert_close(gradient(example("own_estimator").Discounted(0.5)), expected)
    assert example("own_estimator").main(updates=20) > 0.003


def test_a_callback_sees_each_step(capsys):
    example("own_callback").main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == [f"adam, step {n}" for n in range(1, 6)]
    assert "moved 0.100" in lines[0]  # Adam's first step is its rate.


def test_the_documented_commands_run(tmp_path, write_cifar, capsys):
    write_cifar(tmp_path)
    small = "trainer.updates=2 trainer.horizon=2 trainer.validation_tasks=1 evaluation.tasks=2 evaluation.steps=1"
    small += f" evaluation.tuning_tasks=1 evaluation.baselines=[] logger=none device=cpu data_dir={tmp_path}"
    for line in re.findall(r"^metaopt (.*)", (ROOT / "docs/extending.md").read_text(), re.MULTILINE):
        forget_examples()
        more = ["task.batch_size=2", "evaluation.tasks=0"] if "resnet18" in line else []
        assert main([*shlex.split(line), *small.split(), *more]) == 0, capsys.readouterr().err
    assert "adam, step 1" in capsys.readouterr().out
    assert [json.loads(x.read_text())["status"] for x in tmp_path.rglob("result.json")] == ["finished"] * 10
