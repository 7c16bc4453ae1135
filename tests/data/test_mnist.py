import gzip
import hashlib
import shutil
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from unittest.mock import patch

import numpy as np
import pytest
from torchvision import datasets

from metaopt.data.mnist import load_mnist
from metaopt.errors import UserError

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.fixture(autouse=True)
def mirror(tmp_path, write_digits, monkeypatch):
    """torchvision's mirrors become two folders on a local server. The first is empty, and the second is returned."""
    write_digits(tmp_path / "mirror", gzipped=True)
    folder = tmp_path / "mirror" / "MNIST" / "raw"
    sums = [(file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in folder.iterdir()]
    monkeypatch.setattr(datasets.MNIST, "resources", sums)
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{address}empty/", address])
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize("gzipped", [True, False])
def test_a_read_only_folder_is_used_as_it_is(root, write_digits, gzipped):
    images, labels, *test = write_digits(root, gzipped=gzipped).values()
    files = sorted(root.rglob("*"))
    for path in files:
        path.chmod(0o555)
    splits = load_mnist(root, "MNIST")
    expected = {"train": (images[:50], labels[:50]), "validation": (images[50:], labels[50:]), "test": tuple(test)}
    np.testing.assert_equal({name: tuple(split) for name, split in splits.items()}, expected)
    assert sorted(root.rglob("*")) == files  # The superuser could have written all the same.
    for path in files:
        path.chmod(0o755)


def test_gzipped_files_are_unpacked_once_and_again_if_they_or_their_copies_change(root, tmp_path, write_digits):
    images = write_digits(root, gzipped=True)[IMAGES]
    load_mnist(root, "MNIST")
    with patch("gzip.open", side_effect=AssertionError):
        np.testing.assert_equal(load_mnist(root, "MNIST")["train"].images, images[:50])
    copies = tmp_path / "cache" / "unpacked"
    for copy in copies.iterdir():
        copy.write_bytes(copy.read_bytes()[:-1])
    np.testing.assert_equal(load_mnist(root, "MNIST")["train"].images, images[:50])
    shutil.rmtree(root / "MNIST")
    images = write_digits(root, size=5, gzipped=True)[IMAGES]
    np.testing.assert_equal(load_mnist(root, "MNIST")["train"].images, images[:50])
    assert len(list(copies.iterdir())) == 4


def test_gzipped_files_need_no_cache(root, tmp_path, write_digits):
    images = write_digits(root, gzipped=True)[IMAGES]
    (tmp_path / "cache").write_text("not a folder")
    np.testing.assert_equal(load_mnist(root, "MNIST")["train"].images, images[:50])


def test_torchvision_reads_the_same(root, write_digits):
    write_digits(root, gzipped=False)
    theirs = datasets.MNIST(root, train=False)
    np.testing.assert_equal(tuple(load_mnist(root, "MNIST")["test"]), (theirs.data.numpy(), theirs.targets.numpy()))


@pytest.mark.parametrize("gzipped", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:10],
        lambda data: data[:-5],
        lambda data: data + data,
        lambda data: b"<!DOCTYPE html><title>403 Forbidden</title>",
        lambda data: data[:4] + b"\xff" * 12 + data[16:],
    ],
)
def test_a_damaged_file_is_named(root, write_digits, gzipped, damage):
    write_digits(root, gzipped=gzipped)
    (file,) = root.rglob(f"{IMAGES}*")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"{file.name} is damaged or cut off.*Delete it"):
        load_mnist(root, "MNIST")


def test_files_that_do_not_belong_together_are_refused(root, tmp_path, write_digits):
    write_digits(root, gzipped=True)
    write_digits(tmp_path / "other", size=5, gzipped=True)
    raw, other = root / "MNIST" / "raw", tmp_path / "other" / "MNIST" / "raw"
    (other / f"{IMAGES}.gz").replace(raw / f"{IMAGES}.gz")
    with pytest.raises(UserError, match="differ in size"):
        load_mnist(root, "MNIST")
    labels = gzip.decompress((raw / f"{LABELS}.gz").read_bytes())
    for wrong in labels[:-1] + b"\x0a", gzip.decompress((raw / "t10k-labels-idx1-ubyte.gz").read_bytes()):
        (raw / LABELS).write_bytes(wrong)
        with pytest.raises(UserError, match="does not hold labels 0 to 9"):
            load_mnist(root, "MNIST")


def test_an_unreadable_file_is_not_called_damaged(root):
    (root / "MNIST" / "raw" / IMAGES).mkdir(parents=True)
    with pytest.raises(UserError, match=f"Cannot read .*{IMAGES}.*permissions"):
        load_mnist(root, "MNIST")


def test_only_missing_files_are_downloaded(root, write_digits, mirror):
    images = write_digits(root, gzipped=False)[IMAGES]
    (root / "MNIST" / "raw" / IMAGES).unlink()
    np.testing.assert_equal(load_mnist(root, "MNIST")["train"].images, images[:50])
    assert [file.name for file in root.rglob("*.gz")] == [f"{IMAGES}.gz"]


def test_a_bad_download_is_not_kept(root, mirror):
    served = mirror / f"{IMAGES}.gz"
    whole = served.read_bytes()
    served.write_bytes(whole[:100])
    with pytest.raises(UserError, match=rf"Cannot download.*Save it as .*{IMAGES}\.gz"):
        load_mnist(root, "MNIST")
    assert not list(root.rglob("*.gz"))
    served.write_bytes(whole)
    assert len(load_mnist(root, "MNIST")["test"].images) == 20


def test_the_real_set(real_data):
    splits = load_mnist(real_data("MNIST"), "MNIST")
    assert [split.images.shape for split in splits.values()] == [(n, 28, 28) for n in (50_000, 10_000, 10_000)]
