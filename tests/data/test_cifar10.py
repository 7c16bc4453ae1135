import os
import pickle
import shutil

import numpy as np
import pytest

from metaopt.data.cifar10 import load_cifar10
from metaopt.errors import UserError

NAMES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"


@pytest.fixture
def write_folders(paint):
    """An image's red is its label, and its green its number."""

    def write(folder):
        for split, count in ("train", 5), ("test", 1):
            for label, name in enumerate(NAMES):
                for number in range(count):
                    paint(folder / split / name / f"{number}.png", (label, number, 0))

    return write


def tar(folder, name):
    shutil.make_archive(folder.with_name(name), "gztar", folder.parent, folder.name)
    shutil.rmtree(folder)


@pytest.mark.parametrize("packed", [False, True])
def test_all_batches_come_before_class_folders(root, write_cifar, write_folders, packed):
    *train, test = write_cifar(root).values()
    write_folders(root / "cifar10")
    if packed:
        tar(root / "cifar-10-batches-py", "cifar-10-python")
    splits = load_cifar10(root)
    expected = {"train": map(np.concatenate, zip(*train[:4], strict=True)), "validation": train[4], "test": test}
    for name, arrays in expected.items():
        assert all(map(np.array_equal, splits[name], arrays))


@pytest.mark.parametrize("packed", [False, True])
def test_class_folders_come_before_some_batches(root, write_cifar, write_folders, caplog, monkeypatch, packed):
    monkeypatch.setattr("metaopt.data.cifar10._IMAGES", 60)
    write_cifar(root, batches=1)
    write_folders(root / "cifar10-jpeg")
    for split in ("train", "test") if packed else ():
        tar(root / "cifar10-jpeg" / split, split)
    splits = load_cifar10(root)
    assert [(x.labels.tolist(), set(x.images[:, 0, 0, 1])) for x in splits.values()] == [
        ([*range(10)] * 4, {0, 1, 2, 3}),
        ([*range(10)], {4}),
        ([*range(10)], {0}),
    ]
    assert all(np.array_equal(x.images[:, 0, 0, 0], x.labels) for x in splits.values())
    assert len(caplog.messages) == 1 and "batches are partial" in caplog.text


def test_a_partial_set_loads_with_one_line(root, write_cifar, caplog):
    write_cifar(root, batches=2)
    assert len(load_cifar10(root)["train"].labels) == 16
    assert caplog.messages == ["CIFAR-10 is partial: the pickled batches hold 30 of its 60,000 images."]


def test_it_is_downloaded_when_nothing_is_there(root, tmp_path, write_cifar, monkeypatch):
    images, _ = write_cifar(tmp_path)["test_batch"]
    tar(tmp_path / "cifar-10-batches-py", "served")
    monkeypatch.setattr(
        "metaopt.data.cifar10.download", lambda urls, target, md5: shutil.copy(tmp_path / "served.tar.gz", target)
    )
    assert np.array_equal(load_cifar10(root)["test"].images, images)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"<html>", "web page"),
        (pickle.dumps(os.getcwd), "could run code"),
        (pickle.dumps({"data": np.zeros((2, 5), np.uint8), "labels": [0, 1]}), "not a batch"),
        (None, "lacks test_batch"),
    ],
)
def test_a_bad_batch_is_named(root, write_cifar, content, reason):
    write_cifar(root)
    path = root / "cifar-10-batches-py" / "test_batch"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UserError, match=reason) as error:
        load_cifar10(root)
    assert "test_batch" in str(error.value)


def test_a_cut_off_archive_is_named(root, write_cifar):
    write_cifar(root)
    tar(root / "cifar-10-batches-py", "cifar-10-python")
    os.truncate(root / "cifar-10-python.tar.gz", 50_000)
    with pytest.raises(UserError, match=r"python\.tar\.gz.*cut-off"):
        load_cifar10(root)
