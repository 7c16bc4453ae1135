import random
import sys
from collections import namedtuple

import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.learners import NearestNeighbor, ProtoNet
from metaopt.optimizees import MLP
from metaopt.optimizers import SGD, Adam
from metaopt.tasks import Learn2Learn
from metaopt.training import Exam, Method, Trainer

SIZE = {"ways": 3, "shots": 2, "queries": 3}


@pytest.fixture
def l2l():
    return pytest.importorskip("learn2learn")


@pytest.fixture
def tasksets(l2l):
    """Five classes of eight vectors a split. Each vector is its class, one-hot, and then its number / 1000."""

    def make(ways=3, images=5, **options):
        sets = []
        for split in range(3):
            numbers = torch.arange(40 * split, 40 * split + 40)
            vectors = torch.cat([torch.eye(15)[numbers // 8], numbers[:, None] / 1000], 1)
            data = l2l.data.MetaDataset(TensorDataset(vectors, numbers // 8))
            steps = l2l.data.transforms
            steps = [steps.NWays(data, ways), steps.KShots(data, images), steps.LoadData(data)]
            sets.append(l2l.data.Taskset(data, steps, **options))
        return namedtuple("Tasksets", "train validation test")(*sets)

    return make


def sample(task, count, split="test"):
    return task.sample(Draws.of(0, "episodes", range(count)), split).data


@pytest.mark.parametrize("options", [{}, {"num_tasks": 1}, {"images": 7}])
def test_a_users_tasksets_give_proper_episodes(tasksets, options):
    task = Learn2Learn(tasksets=tasksets(**options), network=MLP, **SIZE)
    for index, split in enumerate(["train", "validation", "test"]):
        data = sample(task, 40, split)
        numbers = (1000 * torch.cat([data[x][..., -1].view(40, 3, -1) for x in ("support", "query")], 2)).round().long()
        assert (numbers // 40 == index).all()
        assert (numbers // 8 == numbers[..., :1] // 8).all()
        assert all(len(row.unique()) == 15 for row in numbers)
        assert all(len(label.unique()) == 5 for label in (numbers[..., 0] // 8).T)


def test_episodes_repeat_and_leave_the_global_generators_alone(tasksets):
    task, state = Learn2Learn(tasksets=tasksets(), network=MLP, **SIZE), random.getstate()
    first = sample(task, 3)["query"]
    assert random.getstate() == state
    random.random()
    assert sample(task, 3)["query"].equal(first)


def test_methods_and_learners_solve_them(tasksets, tmp_path):
    task = Learn2Learn(tasksets=tasksets(), network=lambda *sizes: MLP(*sizes, init_std=None), **SIZE)
    learner = ProtoNet(train_ways=20, train_shots=1, train_queries=2)
    assert Trainer(updates=2, validation_tasks=2).fit(task, learner, Adam(), tmp_path).validation == 0
    assert Exam(task, "test", 4, steps=60).validate(Method(SGD(lr=1.0))) == 0
    with pytest.raises(UserError, match="Pre-training needs class labels"):
        NearestNeighbor().bind(task)


@pytest.mark.parametrize(
    ("options", "episode", "message"),
    [
        ({"ways": 4}, {}, "train taskset gives 4 classes of 5 images, and an episode needs 3 of 5"),
        ({}, {"train_shots": 3}, "gives 3 classes of 5 images, and an episode needs 3 of 6"),
        ({"images": 9}, {}, "train taskset has too few classes or images"),
        ({"ways": 6}, {}, "train taskset has too few classes or images"),
    ],
)
def test_tasksets_of_another_size_are_refused(tasksets, options, episode, message):
    with pytest.raises(UserError, match=message):
        Learn2Learn(tasksets=tasksets(**options), network=MLP, **SIZE, **episode)


def test_anything_but_three_tasksets_is_refused(tasksets):
    for wrong in tasksets()[0], tasksets()[:2], [], [x.dataset for x in tasksets()]:
        with pytest.raises(UserError, match="three learn2learn Tasksets"):
            Learn2Learn(tasksets=wrong)


def test_a_benchmark_is_read_from_its_files(l2l, tmp_path):
    for split, folder in enumerate(["train", "val", "test"]):
        for label in range(3):
            (images := tmp_path / "cifarfs" / "processed" / folder / str(label)).mkdir(parents=True)
            for number in range(7):
                Image.new("RGB", (32, 32), (split, label, number)).save(images / f"{number}.png")
    task = Learn2Learn("cifarfs", data_dir=tmp_path, train_shots=4, **SIZE)
    for index, (split, shots) in enumerate({"train": 4, "validation": 2, "test": 2}.items()):
        support = (255 * sample(task, 2, split)["support"]).round()
        assert support.shape == (2, 3 * shots, 3, 32, 32)
        assert (support[:, :, 0] == index).all()
        assert not support[:, :, 1, 0, 0].view(2, 3, shots).std(2).any()


def test_omniglots_splits_share_no_character(l2l, tmp_path, monkeypatch):
    labels = torch.arange(1623).repeat_interleave(2)
    characters = TensorDataset(labels.float().view(-1, 1, 1, 1), labels)
    monkeypatch.setattr(l2l.vision.datasets, "FullOmniglot", lambda **arguments: characters)
    task = Learn2Learn("omniglot", network=MLP, ways=20, shots=1, queries=1, data_dir=tmp_path / "new" / "folder")
    seen = [sample(task, 5, split)["support"].unique() for split in ("train", "validation", "test")]
    assert len(torch.cat(seen).unique()) == sum(map(len, seen))


def test_a_damaged_benchmark_is_explained(l2l, tmp_path):
    (tmp_path / "cifarfs" / "processed").mkdir(parents=True)
    with pytest.raises(UserError, match=r"cannot load cifarfs.*Put its files in"):
        Learn2Learn("cifarfs", data_dir=tmp_path)


def test_without_the_library_the_script_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "learn2learn", None)
    with pytest.raises(UserError, match="scripts/install-learn2learn"):
        Learn2Learn(data_dir=tmp_path)
