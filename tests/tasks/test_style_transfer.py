import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from metaopt.data.styles import load_style
from metaopt.data.vgg import load_vgg
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizers import Adam
from metaopt.reporting.pictures import pictures_figure
from metaopt.tasks import StyleTransfer
from metaopt.training import Exam, Method, compare

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("METAOPT_CACHE", str(tmp_path))


def test_the_loss_is_that_of_torchvisions_layers(art):
    from torchvision.models import vgg

    layers = vgg.make_layers(vgg.cfgs["D"][:11])
    weights = load_file(art["data_dir"] / "vgg16.safetensors")
    layers.load_state_dict({name.removeprefix("features."): x for name, x in weights.items()})
    layers = nn.Sequential(*(nn.AvgPool2d(2) if isinstance(x, nn.MaxPool2d) else x for x in layers))

    def maps(image):
        return [layers[:end](image.permute(2, 0, 1)).flatten(1) for end in (2, 7, 12, 19)]

    def error(x, target):
        return (x - target).square().sum() / target.square().sum()

    task = StyleTransfer(**art | {"image_size": 16}, content_weight=2, style_weight=3, roughness_weight=5)
    problems = task.sample(Draws.of(0, "", range(2)), "train")
    images = Draws.of(0, "rows", range(4)).normal(16, 16, 3)
    expected, style = [], maps((task.style / 255 - MEAN) / DEVIATION)
    for row, image in enumerate(images):
        own, content = maps(image), maps((problems.data["pictures"][row // 2] / 255 - MEAN) / DEVIATION)
        grams = sum(error(x @ x.T, y @ y.T) for x, y in zip(own, style, strict=True)) / 4
        rough = torch.cat([(image[1:] - image[:-1]).flatten(), (image[:, 1:] - image[:, :-1]).flatten()])
        expected.append((2 * error(own[2], content[2]) + 3 * grams + 5 * rough.square().mean()) * (16 / 64) ** 2)
    torch.testing.assert_close(task.loss(images.flatten(1), {}, task.batch(problems, 0))[0], torch.stack(expected))


def test_a_comparison_shows_content_style_and_results(art):
    task = StyleTransfer(**art, style="mosaic")
    comparison = compare(
        Exam(task, "test", 2, steps=2), {"slow": Method(Adam(lr=1e-9)), "fast": Method(Adam(lr=0.3))}, []
    )
    shown = {
        x.get_title(): np.asarray(x.images[0].get_array()) for x in pictures_figure(comparison.details["pictures"]).axes
    }
    assert list(shown) == ["content", "style", "slow", "fast"]
    assert np.array_equal(shown["content"], np.vstack([task.images["test"][0]] * 2))
    assert np.array_equal(shown["style"], np.vstack([load_style("mosaic", 8)] * 2))
    assert np.allclose(shown["slow"].mean((0, 1)), 255 * MEAN, atol=2) and shown["fast"].std() > shown["slow"].std()


def test_splits_share_no_picture_and_a_style_may_be_a_file(art):
    task = StyleTransfer(**art, style=art["root"] / "0.png")
    assert {name: len(x) for name, x in task.images.items()} == {"train": 3, "validation": 1, "test": 1}
    assert len(torch.cat(list(task.images.values())).unique(dim=0)) == 5
    assert np.array_equal(task.style, Image.open(art["root"] / "0.png"))


def test_a_download_keeps_only_the_layers_that_are_used(art, tmp_path, monkeypatch):
    weights = load_file(art["data_dir"] / "vgg16.safetensors")
    save_file(weights | {"head.fc.bias": torch.zeros(1000)}, tmp_path / "whole")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: tmp_path / "whole")
    load_vgg(tmp_path / "data")
    torch.testing.assert_close(load_file(tmp_path / "data" / "vgg16.safetensors"), weights)


def test_bad_inputs_are_named(art, tmp_path):
    shutil.copy(art["root"] / "0.png", tmp_path / "vgg16.safetensors")
    for change, message in [
        ({"style": "cubism"}, "swirls or mosaic"),
        ({"image_size": 4}, "8 or more"),
        ({"root": tmp_path / "none"}, "not a folder"),
        ({"root": tmp_path}, "has 0 images"),
        ({"root": None}, "no miniImageNet"),
        ({"data_dir": tmp_path}, "Delete it"),
    ]:
        with pytest.raises(UserError, match=message):
            StyleTransfer(**art | change)
