"""What a checkpoint brings from its run to another command."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from torch import nn

QUIET = "logger=none device=cpu"


def network(input_shape, outputs, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Tanh(), nn.Linear(width, outputs))


def other_network(*arguments, width):
    return network(*arguments, width)


def problems(folder):
    return {
        label: x["problems"] for label, x in json.loads(Path(folder, "details.json").read_text())["methods"].items()
    }


def test_listed_checkpoints_score_what_they_scored_whichever_comes_first(metaopt, episodes):
    metaopt(f"train {episodes} optimizer=maml optimizee.activation=tanh task.batch_norm=transductive run_dir=a")
    metaopt(f"train {episodes} learner=protonet learner.train_queries=2 optimizee.width=7 run_dir=b")
    for first, second in "ab", "ba":
        metaopt(f"compare checkpoint={first} optimizers=[{second}] {QUIET} run_dir={first}{second}")
        assert problems(first + second) == problems("a") | problems("b")
    assert "transductive" in metaopt("compare resume=ab").out.splitlines()[0]
    metaopt(f"compare checkpoint=b optimizers=[a] task.batch_norm=support {QUIET} run_dir=typed")
    assert not json.loads(Path("typed/result.json").read_text())["scores"]["maml"]["transductive"]


def test_each_checkpoint_of_a_sweep_brings_its_own_task(metaopt, quadratics, episodes, trained):
    metaopt(f"train {episodes} optimizer=maml seed=3 run_dir=maml")
    metaopt(f"evaluate -m checkpoint={trained},maml,absent {QUIET} run_dir=sweep", status=1)
    assert [problems("sweep/0"), problems("sweep/1")] == [problems(trained), problems("maml")]
    assert json.loads(Path("sweep/1/run.json").read_text())["choices"]["task"] == "image_folder"
    assert "no checkpoint" in json.loads(Path("sweep/2/result.json").read_text())["error"]


def test_a_sweep_over_checkpoints_takes_their_tasks_keys(metaopt, episodes):
    metaopt(f"train {episodes} optimizer=maml run_dir=maml")
    metaopt(f"evaluate -m checkpoint=maml,maml/last.safetensors task.shots=2 {QUIET} run_dir=sweep")
    metaopt(f"evaluate checkpoint=maml task.shots=2 {QUIET} run_dir=alone")
    assert yaml.safe_load(Path("sweep/1/config.yaml").read_text())["task"]["shots"] == 2
    assert problems("sweep/0") == problems("alone")


def test_weights_are_not_scored_on_classes_that_they_were_trained_on(metaopt, episodes, images):
    metaopt(f"train {episodes} optimizer=maml run_dir=run")
    moved = Path(shutil.copytree(images, "moved"))
    metaopt(f"evaluate checkpoint=run task.root=moved {QUIET}")
    (moved / "train/train_a").rename(moved / "test/train_a")
    for line in f"evaluate checkpoint=run {QUIET}", f"train {episodes} optimizer=maml init_from=run":
        assert "trained on 1 of the classes" in metaopt(f"{line} task.root=moved", status=2).err


def test_a_mixture_reads_the_data_folder(metaopt, quadratics, result, write_digits, tmp_path):
    write_digits(tmp_path / "own")
    metaopt(f"train {quadratics} mixture=[{{task:{{name:mnist}},optimizee:{{name:mlp}}}}] data_dir=own run_dir=run")
    assert result(Path("run"))["updates"] == 6


def test_a_run_that_skipped_its_scoring_can_be_scored(metaopt, quadratics):
    metaopt(f"train {quadratics} evaluation.tasks=0 run_dir=run")
    assert "final loss" in metaopt(f"evaluate checkpoint=run {QUIET}").out


def test_preprocessing_is_taken_to_other_images(metaopt, quadratics, write_digits, tmp_path):
    write_digits(tmp_path), write_digits(tmp_path, "FashionMNIST")
    line = f"task=mnist task.standardize=true task.image_size=2 task.classes=[0,1] data_dir={tmp_path}"
    metaopt(f"train {line} trainer.updates=0 trainer.horizon=1 evaluation.tasks=0 {QUIET} run_dir=run")
    task = yaml.safe_load(metaopt("evaluate checkpoint=run task=fashion_mnist --cfg job").out)["task"]
    assert (task["name"], task["standardize"], task["image_size"], task["classes"]) == ("fashion_mnist", True, 2, None)


def test_a_network_typed_as_a_dict_resumes_and_is_scored(metaopt, episodes, on_row):
    line = " ".join(x for x in episodes.split() if not x.startswith("optimizee"))
    typed = f"++optimizee={{_target_:{__name__}.network,width:3}}"
    on_row(1, lambda: signal.raise_signal(signal.SIGINT))
    said = metaopt(f"train {line} optimizer=maml optimizee=none {typed} run_dir=run", status=130)
    assert f"metaopt train resume=run '{typed}'" in said.err
    metaopt(f"train resume=run {typed}")
    metaopt(f"evaluate checkpoint=run {typed} {QUIET} run_dir=again")
    assert problems("again") == problems("run")


def test_a_typed_target_is_not_replaced_unnoticed(metaopt, episodes):
    Path("own/optimizee").mkdir(parents=True)
    Path("own/optimizee/mine.yaml").write_text(f"{{_target_: {__name__}.network, width: 3}}")
    line = " ".join(x for x in episodes.split() if not x.startswith("optimizee"))
    typed = f"optimizee._target_={__name__}.other_network"
    metaopt(f"train --config-dir own {line} optimizer=maml optimizee=mine {typed} run_dir=run")
    assert f"trained with {typed}" in metaopt("evaluate --config-dir own checkpoint=run", status=2).err
    metaopt(f"evaluate --config-dir own checkpoint=run {typed} {QUIET}")


def test_a_sweep_of_comparisons_shows_each_method(metaopt):
    small = f"evaluation.tasks=2 evaluation.steps=2 {QUIET}"
    metaopt(
        f"compare -m seed=0,1 optimizers=[{{name:sgd,lr:0.01,label:a}},{{name:adam,lr:0.1,label:b}}] {small} run_dir=s"
    )
    metaopt("report s")
    for label in "ab":
        mean = sum(sum(problems(f"s/{seed}")[label]["final_loss"]) for seed in "01") / 4
        assert f"{label}: final loss" in (text := Path("s/report.md").read_text()) and f"{mean:#.4g} ±" in text


def test_a_suites_folder_refuses_other_optimizers(metaopt):
    Path("suite.yaml").write_text("{steps: 2, problems: {bowl: [task=quadratics, evaluation.tasks=2]}}")
    line = f"compare suite=suite.yaml {QUIET} run_dir=suite optimizers=[{{name:adam,lr:0.1,label:adam}}]"
    metaopt(line)
    assert "Already ended" in metaopt(f"{line} threads=1").err
    assert "ran without optimizers=" in metaopt(line.replace("0.1", "0.2"), status=2).err
    Path("suite.yaml").write_text("{steps: 2, problems: {bowl: [task=quadratics], saddle: [task=saddle]}}")
    assert "ran with evaluation.tasks=2" in metaopt(line, status=2).err
    Path("suite.yaml").write_text("{steps: 2, problems: {letters: [task=omniglot]}}")
    assert "letters has episodes" in metaopt(line, status=2).err


@pytest.mark.parametrize("name", ["es", "pes"])
def test_evolution_strategies_need_no_other_key_on_quadratics(metaopt, quadratics, result, name):
    metaopt(f"train {quadratics} estimator={name} trainer.unroll=6 run_dir=run")
    assert result(Path("run"))["updates"] == 6
