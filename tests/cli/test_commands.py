import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import metaopt as library
from metaopt.cli.composing import HAND_DESIGNED
from metaopt.optimizers import RULES


def test_a_run_records_what_repeats_it(trained, metaopt, result, numbers, tmp_path):
    names = {"run.json", "config.yaml", "metrics.jsonl", "details.json", "result.json", "curves.png"}
    assert {path.name for path in trained.glob("[!.]*")} == names | {"best.safetensors", "last.safetensors"}
    provenance = result(trained)["provenance"]
    assert provenance["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    command = shlex.split(provenance["command"])[1:]
    metaopt("", *command, "run_dir=~/é b=c")
    assert numbers(tmp_path / "é b=c") == numbers(trained)
    metaopt("", *command, "run_dir=other", "seed=1")
    assert result(Path("other"))["validation"] != result(trained)["validation"]


def test_a_reloaded_checkpoint_scores_what_it_scored(trained, metaopt, result):
    shutil.copy(trained / "best.safetensors", "moved.safetensors")
    metaopt("evaluate checkpoint=moved.safetensors logger=none device=cpu run_dir=again")
    assert result(Path("again"))["scores"] == result(trained)["scores"]
    assert result(Path("again"))["validation"] == result(trained)["validation"]


@pytest.mark.parametrize("method", ["optimizer=anil", "learner=protonet learner.train_ways=3 learner.train_queries=2"])
def test_a_few_shot_checkpoint_brings_its_task(method, episodes, metaopt, result):
    metaopt(f"train {episodes} {method} run_dir=run")
    metaopt("evaluate checkpoint=run logger=none device=cpu run_dir=again")
    assert result(Path("again"))["scores"] == result(Path("run"))["scores"]


def test_typed_keys_win_over_a_checkpoints(trained, metaopt, result):
    metaopt(f"evaluate checkpoint={trained} logger=none task.dimension=5 trainer.horizon=3 run_dir=run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["task"]["dimension"], config["evaluation"]["tasks"]) == (5, 3)
    assert result(Path("run"))["scores"]["coordinatewise_lstm"]["steps"] == 3


def test_compare_scores_all_on_the_same_problems(trained, quadratics, metaopt, result):
    entries = "optimizers=[sgd,{name:adam,lr:0.1,label:ours},{name:torch.optim.Adam,lr:0.1,label:torch}]"
    metaopt(f"compare checkpoint={trained} {entries} logger=none device=cpu run_dir=run")
    scores = result(Path("run"))["scores"]
    assert scores["coordinatewise_lstm"] == result(trained)["scores"]["coordinatewise_lstm"]
    assert scores["ours"]["final_loss"] == pytest.approx(scores["torch"]["final_loss"], rel=1e-4)
    metaopt(f"evaluate {quadratics} optimizer=sgd optimizer.lr={scores['sgd']['lr']} run_dir=sgd")
    assert result(Path("sgd"))["scores"]["sgd"]["final_loss"] == pytest.approx(scores["sgd"]["final_loss"], rel=1e-4)


def test_an_entry_may_change_a_checkpoints_hyperparameters(trained, metaopt, result):
    line = f"compare checkpoint={trained} logger=none device=cpu run_dir=run"
    assert "Choose from: lr" in metaopt(line, f"optimizers=[{{name:{trained},width:3}}]", status=2).err
    assert (
        "cannot take lr=-1 from the list entry" in metaopt(line, f"optimizers=[{{name:{trained},lr:-1}}]", status=2).err
    )
    metaopt(line, f"optimizers=[{{name:{trained},lr:0}},{{name:sgd,lr:0,label:still}}]")
    own, stopped, still = (x["final_loss"] for x in result(Path("run"))["scores"].values())
    assert own != stopped == still


def test_a_learner_begins_with_a_pretrained_embedding(episodes, metaopt):
    metaopt(f"train {episodes} learner=nearest_neighbor learner.train_ways=3 run_dir=first")
    metaopt(
        f"train {episodes} learner=matching_net_fce learner.train_shots=1 learner.train_queries=1 seed=1",
        "trainer.updates=0",
        "pretraining.checkpoint=first",
        "run_dir=second",
    )
    first, second = (load_file(f"{x}/best.safetensors")["model.embedding.params"] for x in ("first", "second"))
    assert torch.equal(first, second)


def test_init_from_starts_at_the_trained_weights(trained, quadratics, metaopt):
    metaopt(f"train {quadratics} trainer.updates=0 seed=5 init_from={trained} run_dir=run")
    torch.testing.assert_close(*(load_file(x / "best.safetensors") for x in (trained, Path("run"))), rtol=0, atol=0)
    assert library.load("run").name == "coordinatewise_lstm"


def test_report_reads_real_runs(trained, metaopt, contents):
    before = contents(trained)
    metaopt(f"report {trained} out=report")
    assert "data:image/png" in Path("report/report.html").read_text()
    assert "coordinatewise_lstm" in Path("report/report.csv").read_text()
    assert contents(trained) == before


def test_help_and_cfg_write_nothing(metaopt, tmp_path):
    assert "coordinatewise_lstm" in metaopt("--help").out
    assert yaml.safe_load(metaopt("train task=mnist --cfg job").out)["task"]["name"] == "mnist"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", HAND_DESIGNED)
def test_a_rules_config_has_its_classs_defaults(name):
    pieces, own = (
        yaml.safe_load((files("metaopt_configs") / f"optimizer/{x}.yaml").read_text()) for x in ("_pieces", name)
    )
    config = {key: x for key, x in (pieces | own).items() if key not in ("defaults", "name")}
    assert config.keys() == RULES[name]().arguments().keys()
    assert RULES[name](**config).arguments() == RULES[name]().arguments()
