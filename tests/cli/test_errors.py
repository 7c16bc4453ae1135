import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file


def refusal(said):
    assert not said.out
    assert said.err.count("\n") == 1, said.err
    return said.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trian", "Begin with one of: train"),
        ("train trainer.unrol=3", "Did you mean 'trainer.unroll'?"),
        ("train task=mnsit", "Did you mean 'mnist'?"),
        ("train mnist", "Write key=value"),
        ("train --multi-run", "There is no flag '--multi-run'"),
        ("train teacher={name:nesterov,momentum:0.5}", "write ++teacher={...}"),
        ("train optimizer=lion start=learned estimator.second_order=true", "lion passes on no second derivative: its"),
        ("train task=null", "Leave it out"),
        ("train task=mnist optimizee=none", "needs a network"),
        ("evaluate -m optimizer=momentum,nesterov optimizer.momentum=0.5 run_dir=.", "++optimizer.momentum="),
        ("train seed=0,1", "Add -m"),
        ("train -m seed=0,1 trainer.unrol=3 run_dir=.", "Did you mean 'trainer.unroll'?"),
        ("train -m run_dir=a,b", "Give one value"),
        ("train hydra.run.dir=a", "run_dir=FOLDER"),
        ("train trainer.updates=many", "trainer.updates=many is not valid. It should be a valid integer"),
        ("train optimizer.width=-1", "optimizer.width=-1 is not valid"),
        ("train evaluation.baselines=[adma]", "Did you mean 'adam'?"),
        ("train logger.mode=loud", "'offline'"),
        ("train device=cuda:99", "Use device=cpu"),
        pytest.param(
            "train device=cuda", "Use device=cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU")
        ),
        ("train task=image_folder", "Set it: task.root="),
        ("train task=image_folder task.root=nowhere", "nowhere is not a folder. Set task.root"),
        ("train resume=nowhere", "run.json is missing"),
        ("evaluate", "has to be trained first"),
        ("evaluate optimizer=adam init_from=a", "Use checkpoint=RUN"),
        ("compare optimizer=adam optimizer.lr=0.5", "optimizers=[{name:adam"),
        ("compare start=learned", "start would have no effect"),
        ("train optimizers=[sgd]", "evaluation.baselines"),
        ("train pretraining.checkpoint=a", "Add start=pretrained"),
        ("train task=omniglot learner=protonet start=pretrained", "A learner has no start"),
        ("report a --out b", "out=FOLDER"),
        ("evaluate checkpoint=nowhere", "There is no checkpoint"),
        ("evaluate checkpoint=a optimizer.lr=1", "optimizer.lr would have no effect"),
        ("report nowhere", "Name the folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(line, words, metaopt, tmp_path):
    assert words in refusal(metaopt(line, status=2))
    assert not list(tmp_path.glob("[!.]*"))


def test_damaged_data_is_named(metaopt, episodes, images):
    (raw := Path("data/MNIST/raw")).mkdir(parents=True)
    for name in (f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")):
        (raw / name).write_bytes(gzip.compress(b"<html>Not found</html>"))
    assert str(raw) in refusal(metaopt("train task=mnist data_dir=data", status=2))
    shutil.copytree(images, "images")
    Path("images/val/val_b/2.png").write_text("<html>")
    assert "val_b/2.png" in metaopt(f"train {episodes} task.root=images", status=2).err
    assert not Path("outputs").exists()


def test_cut_off_foreign_and_newer_checkpoints_are_refused(trained, metaopt):
    Path("cut").write_bytes((trained / "best.safetensors").read_bytes()[:-9])
    torch.save({"weight": torch.ones(1)}, "pickled")
    headers = {"foreign": {}, "empty": {"metaopt": '{"format": 1}'}, "newer": {"metaopt": '{"format": 2}'}}
    for name, header in headers.items():
        save_file({"weight": torch.ones(1)}, name, header or None)
    for name in "cut", "pickled", "foreign", "empty":
        assert f"{name} is cut off, or is not a metaopt" in refusal(metaopt(f"evaluate checkpoint={name}", status=2))
    assert "Upgrade" in refusal(metaopt("evaluate checkpoint=newer", status=2))


def test_weights_of_another_shape_are_refused(trained, quadratics, metaopt):
    said = metaopt(f"train {quadratics} optimizer.width=3 init_from={trained}", status=2)
    assert "another method or network" in refusal(said)


def test_help_and_mistyped_configs_are_answered_without_torch():
    lines = ["--help", "trian", "train task=mnsit", "train trainer.unrol=3", "reproduce paper=ravi2017 sed=1"]
    code = f"""
import sys
from metaopt.cli.main import main
assert [main(line.split()) for line in {lines}] == [0, 2, 2, 2, 2]
assert not {{"torch", "matplotlib", "wandb", "numba"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


@pytest.mark.parametrize(("text", "words"), [("seed: 3", "# @package _global_"), ("a:\n\tb: 1", "not valid YAML")])
def test_a_preset_that_would_not_apply_is_refused(metaopt, text, words):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(text)
    assert words in refusal(metaopt("train --config-dir own experiment=mine", status=2))


@pytest.mark.parametrize("line", ["train -m seed=0,1", "reproduce paper=ravi2017", "compare suite=held_out"])
def test_torchrun_takes_one_run(metaopt, monkeypatch, line):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "use a launcher" in refusal(metaopt(line, status=2))
