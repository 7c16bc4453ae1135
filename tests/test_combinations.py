"""Shipped tasks × optimizees × optimizers or learners train, or are refused at the start with the reason."""

import functools
import math
import re
from importlib.resources import files

import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from metaopt.cli.building import build_task
from metaopt.cli.commands import Train
from metaopt.cli.composing import HAND_DESIGNED, prepare
from metaopt.cli.settings import General
from metaopt.errors import UserError

TINY = {
    "task": {
        "image_size": 4,
        "ways": 2,
        "queries": 2,
        "train_queries": None,
        "shift": 1,
        "precision": "float32",
        "context": 2,
    },
    "optimizee": {"width": 2, "filters": 4, "downsample": "stride", "heads": 1},
    "trainer": {"updates": 1, "horizon": 2, "meta_batch": 1, "validation_tasks": 1, "validation_steps": 1},
    "pretraining": {"updates_each": 1},
    "evaluation": {"tasks": 0, "baselines": []},
}
TINIER = {"width": 1, "filters": 1, "horizon": 1, "validation_steps": 0}  # A Hessian takes a pass for each weight.
TWINS = {"fashion_mnist": "mnist", "beale": "ravine", "rosenbrock": "ravine", "saddle": "ravine"}  # But for `task`.
# These share their machinery with a pair that meets every method, so they meet three.
OTHER_PAIRS = {
    "style_transfer": ["none"],
    "cifar10": ["convnet", "resnet", "recurrent"],
    "autoencoder": ["mlp"],
    "text": ["transformer"],
}
USERS_OWN = "dataset", "dataset_episodes", "function"  # They have no data; the examples run them.
FEW_METHODS = "adam", "coordinatewise_lstm", "maml"


def shipped(group):
    names = (file.name.removesuffix(".yaml") for file in (files("metaopt_configs") / group).iterdir() if file.is_file())
    return sorted(name for name in names if name[0] != "_" and name != "none")


@functools.cache
def compose(*overrides):
    prepare()
    with hydra.initialize_config_module("metaopt_configs", version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("config", list(overrides)), resolve=True)


def config_of(task, optimizee, group, method):
    """Composing takes longer than training, so sections that depend on one choice alone are composed once."""
    plain = compose(f"task={task}", "optimizer=sgd")
    if method in HAND_DESIGNED:
        config = plain | {"optimizer": compose(f"optimizer={method}")["optimizer"]}
    elif task in TWINS:
        config = compose(f"task={TWINS[task]}", f"{group}={method}") | {"task": plain["task"]}
    else:
        config = compose(f"task={task}", f"{group}={method}")
    config = config | {"optimizee": compose(f"optimizee={optimizee}")["optimizee"]}
    for name, tiny in TINY.items():
        values = tiny | TINIER if method == "newton" else tiny
        config[name] = config[name] and {key: values.get(key, x) for key, x in config[name].items()}
    return config


@pytest.fixture(scope="module")
def data(tmp_path_factory, write_digits, write_cifar):
    root, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for edition in "MNIST", "FashionMNIST":
        write_digits(root, edition)
    write_cifar(root)
    (root / "text.txt").write_text("To be fitted. " * 5)
    folders = [f"miniimagenet/{split}/{split}{n}" for split in ("train", "val", "test") for n in range(2)]
    alphabets = "images_background/Latin", "images_background/Hebrew", "images_evaluation/Tibetan"
    for folder in folders + [f"omniglot-py/{alphabet}/character01" for alphabet in alphabets]:
        (root / folder).mkdir(parents=True)
        for number in range(16):
            Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).save(root / folder / f"{number}.png")
    (root / "cifarfs").mkdir()
    (root / "cifarfs" / "processed").symlink_to(root / "miniimagenet")
    return root


def reason_to_refuse(config, optimizee, method):
    task = config["task"]
    if optimizee != "none" and not compose(f"task={task['name']}", "optimizer=sgd")["optimizee"]:
        return "optimizes a plain vector"
    if "ways" not in task:
        if config["learner"]:
            return "labels few-shot episodes"
        if config["start"]["pretrained"]:
            return "Only few-shot tasks have a pre-trained start"
        if method == "anil" and optimizee == "none":
            return "No tensor is left for the pattern 'head"
    if method == "lstm_pair" and not any(name.startswith("conv") for name in build_task(config).layout.shapes):
        return "No tensor is left for the pattern 'conv"
    if task["name"] == "learn2learn" and (config["start"]["pretrained"] or method == "nearest_neighbor"):
        return "Pre-training needs class labels"
    return None


@pytest.mark.parametrize("task", [x for x in shipped("task") if x not in USERS_OWN])
def test_each_trains_or_is_refused_with_the_reason(task, data, art, tmp_path, monkeypatch, subtests):
    monkeypatch.setenv("METAOPT_DATA", str(data))
    monkeypatch.setenv("METAOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    if task == "learn2learn":
        pytest.importorskip("learn2learn")
    optimizees = ["conv4", "mlp"] + ["none"] * (not compose(f"task={task}", "optimizer=sgd")["optimizee"])
    own = {
        "image_folder": {"root": data / "miniimagenet"},
        "learn2learn": {"queries": 15},
        "text": {"path": data / "text.txt"},
        "style_transfer": art,
    }
    for optimizee in OTHER_PAIRS.get(task, optimizees):
        for group in "optimizer", "learner":
            for method in shipped(group):
                if task in OTHER_PAIRS and method not in FEW_METHODS:
                    continue
                config = config_of(task, optimizee, group, method)
                config["task"] |= own.get(task, {})
                if task == "rosenbrock" and method in ("maml", "meta_sgd"):  # Their rates suit networks.
                    config["optimizer"]["lr"] /= 100
                with subtests.test(f"{optimizee} {method}"):
                    check(config, reason_to_refuse(config, optimizee, method), tmp_path / optimizee / method)


def check(config, reason, folder):
    def start():
        return Train(config, General(**config), build_task(config))

    if reason:
        with pytest.raises(UserError, match=re.escape(reason)):
            start()
        return
    command, result = start(), {}
    before = [x.detach().clone() for x in command.model.parameters()]
    command.run(folder, lambda metrics: None, {}, result)
    assert (result["status"], result["skipped"]) == ("finished", 0) and math.isfinite(result["validation"])
    assert not before or not all(map(torch.equal, before, command.model.parameters()))
