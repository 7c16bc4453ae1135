from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import vector_to_parameters

from metaopt.draws import Draws
from metaopt.optimizees import MLP
from metaopt.tasks import MNIST, FashionMNIST


def test_batches_come_from_their_own_split_with_their_labels(tmp_path, write_digits):
    images, labels, *test = map(torch.tensor, write_digits(tmp_path, "FashionMNIST").values())
    task = FashionMNIST(batch_size=500, data_dir=tmp_path)
    splits = {"train": (images[:50], labels[:50]), "validation": (images[50:], labels[50:]), "test": test}

    def pairs(images, labels):
        return {(*image.flatten().tolist(), label) for image, label in zip(images, labels.tolist(), strict=True)}

    for split, expected in splits.items():
        problems = task.sample(Draws.of(0, split, range(2)), split)
        batch, held_out = task.batch(problems, 0), task.held_out_batch(problems, 0)
        assert pairs((255 * batch.inputs[0]).round(), batch.labels[0]) == pairs(*expected)
        assert not pairs((255 * held_out.inputs[0]).round(), held_out.labels[0]) & pairs(*expected)
        assert len(torch.cat([batch.labels, task.batch(problems, 1).labels]).unique(dim=0)) == 4


def test_the_final_loss_is_over_the_whole_split(tmp_path, write_digits, monkeypatch):
    monkeypatch.setattr("metaopt.tasks.mnist._IMAGES_AT_ONCE", 7)
    train_images, train_labels, images, labels = map(torch.tensor, write_digits(tmp_path).values())
    task, draws = MNIST(partial(MLP, init_std=1.0), data_dir=tmp_path), Draws.of(0, "test", range(2))
    params, network = task.initial_params(draws), MLP((4, 4), 10)
    metrics = task.metrics(params, {}, task.sample(draws, "test"))
    for row in range(2):
        vector_to_parameters(params[row], network.parameters())
        assert metrics["final_loss"][row].item() == pytest.approx(cross_entropy(network(images / 255), labels).item())
        right = network(train_images[50:] / 255).argmax(1) == train_labels[50:]
        assert metrics["held_out_accuracy"][row] == right.float().mean()
