from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import vector_to_parameters

from metaopt import backend
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees import MLP, ConvNet
from metaopt.tasks import CIFAR10, MNIST, Autoencoder, FashionMNIST
from metaopt.tasks.base import Room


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


def test_the_kernel_draws_the_plain_definitions_batches(tmp_path, write_cifar):
    write_cifar(tmp_path)
    task = CIFAR10(batch_size=37, data_dir=tmp_path, image_size=9)
    problems = task.sample(Draws.of(5, "train", range(3)), "train")
    with backend("reference"):
        expected = task.batch(problems, 4)
    torch.testing.assert_close(task.batch(problems, 4), expected, rtol=0, atol=0)


def test_the_final_loss_is_over_the_whole_split(tmp_path, write_digits, monkeypatch):
    monkeypatch.setattr(MNIST, "room", Room(weights=1000, activations=10**6, examples=7))
    train_images, train_labels, images, labels = map(torch.tensor, write_digits(tmp_path).values())
    task, draws = MNIST(partial(MLP, init_std=1.0), data_dir=tmp_path), Draws.of(0, "test", range(2))
    params, network = task.initial_params(draws), MLP((4, 4), 10)
    metrics = task.metrics(params, {}, task.sample(draws, "test"))
    for row in range(2):
        vector_to_parameters(params[row], network.parameters())
        assert metrics["final_loss"][row].item() == pytest.approx(cross_entropy(network(images / 255), labels).item())
        right = network(train_images[50:] / 255).argmax(1) == train_labels[50:]
        assert metrics["held_out_accuracy"][row].item() == pytest.approx(right.float().mean().item())


def whole(task, split):
    inputs, targets = task.examples(split, torch.arange(task.count(split))[None])
    return inputs[0], targets[0]


def test_images_are_shrunk_and_greyed_as_pillow_does(tmp_path, write_cifar):
    images, _ = write_cifar(tmp_path)["test_batch"]
    task = CIFAR10(MLP, image_size=8, grey=True, data_dir=tmp_path)
    expected = np.stack([Image.fromarray(image).reduce(4).convert("L") for image in images])
    np.testing.assert_allclose(255 * whole(task, "test")[0][:, 0], expected, atol=1.001)


def test_chosen_classes_are_numbered_in_order_and_standardized(tmp_path, write_digits):
    *_, images, labels = write_digits(tmp_path).values()
    task = MNIST(classes=[7, 2], standardize=True, data_dir=tmp_path)
    kept = np.isin(labels, [7, 2])
    assert task.layout.shapes["head.bias"] == (2,)
    assert np.array_equal(task.images["test"][..., 0], images[kept])
    assert np.array_equal(task.labels["test"], labels[kept] == 2)
    variance, mean = torch.var_mean(whole(task, "train")[0], correction=0)
    assert (variance.item(), mean.item()) == pytest.approx((1, 0), abs=1e-5)


def test_tasks_share_their_images(tmp_path, write_digits):
    write_digits(tmp_path)
    first, second = (MNIST(batch_size=size, image_size=2, data_dir=tmp_path).to("cpu") for size in (1, 2))
    assert first.images["train"].data_ptr() == second.images["train"].data_ptr()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"image_size": 5}, "4 or less"),
        ({"classes": [1]}, "two or more"),
        ({"classes": [1, 2, 1]}, "each once"),
        ({"network": torch.nn.Linear(3, 10)}, "cannot read a batch"),
        ({"network": MLP((4, 4), 3)}, r"needs \(10,\)"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, write_digits, arguments, reason):
    write_digits(tmp_path)
    with pytest.raises(UserError, match=reason):
        MNIST(data_dir=tmp_path, **arguments)


def test_the_final_loss_takes_statistics_of_the_final_weights(tmp_path, write_digits, monkeypatch):
    write_digits(tmp_path)
    task, draws = MNIST(partial(ConvNet, filters=2, init_std=None), data_dir=tmp_path), Draws.of(0, "test", range(1))
    params, network, seen = task.initial_params(draws), ConvNet((1, 4, 4), 10, filters=2), []
    examples = task.examples
    monkeypatch.setattr(task, "examples", lambda *which: seen.append(examples(*which)) or seen[-1])
    stale = {name: x + 5 for name, x in task.initial_buffers().items()}
    loss = task.metrics(params, stale, task.sample(draws, "test"))["final_loss"]
    vector_to_parameters(params[0], [x for x in network.parameters() if x.requires_grad])
    torch.optim.swa_utils.update_bn([seen[0][0][0]], network)
    inputs, labels = whole(task, "test")
    assert loss.item() == pytest.approx(cross_entropy(network.eval()(inputs), labels).item(), rel=1e-5)


def test_an_autoencoder_is_scored_against_its_inputs(tmp_path, write_digits):
    *_, images, _ = map(torch.tensor, write_digits(tmp_path).values())
    task, draws = Autoencoder(partial(MLP, init_std=1.0), data_dir=tmp_path), Draws.of(0, "test", range(1))
    params, network, pixels = task.initial_params(draws), MLP((4, 4), 16), images.flatten(1) / 255
    vector_to_parameters(params[0], network.parameters())
    loss = task.metrics(params, {}, task.sample(draws, "test"))["final_loss"]
    assert loss.item() == pytest.approx(mse_loss(network(pixels), pixels).item())
