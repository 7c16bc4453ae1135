import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from metaopt.data.image_folder import load_image_folder
from metaopt.data.images import ImageFormat
from metaopt.errors import UserError


def load(root, size=2):
    return load_image_folder(root, size, fractions=(1, 0, 0))["train"]


@pytest.fixture(autouse=True)
def decoded(root, paint, monkeypatch):
    """Fills the data folder with one image, and records every decoding."""
    paint(root / "cat" / "1.png", (10, 20, 30))
    calls, decode = [], ImageFormat.decode
    monkeypatch.setattr(ImageFormat, "decode", lambda self, file: calls.append(file.name) or decode(self, file))
    return calls


def test_images_are_decoded_once_with_progress_on_stderr(root, decoded, capsys):
    assert load(root).fingerprint == load(root).fingerprint
    assert decoded == ["1.png"]
    printed = capsys.readouterr()
    assert "Decoding" in printed.err
    assert not printed.out


def test_parallel_jobs_share_one_decoding(root, decoded):
    with ThreadPoolExecutor(4) as jobs:
        assert len({split.fingerprint for split in jobs.map(load, [root] * 4)}) == 1
    assert decoded == ["1.png"]


def test_writing_to_the_images_leaves_the_cache_alone(root):
    images = load(root).images
    assert isinstance(images, np.memmap)
    images[:] = 0
    assert load(root).images[0, 0, 0].tolist() == [10, 20, 30]


def test_a_changed_source_replaces_the_cache(root, image_cache, paint):
    before = load(root)
    paint(root / "cat" / "1.png", (0, 0, 0))
    after = load(root)
    assert (before.images.max(), after.images.max()) == (30, 0)
    assert before.fingerprint != after.fingerprint
    paint(root / "cat" / "2.png", (0, 0, 0))
    assert load(root).counts == (2,)
    assert len(list(image_cache.glob("*.bin"))) == 1


def test_the_fingerprint_follows_content_not_place(root, tmp_path):
    assert load(shutil.copytree(root, tmp_path / "copy")).fingerprint == load(root).fingerprint
    assert load(root, size=3).fingerprint != load(root).fingerprint


@pytest.mark.parametrize("kept", [0, 8, 40, -1])
def test_a_cut_off_cache_is_rebuilt(root, image_cache, kept):
    load(root)
    (file,) = image_cache.glob("*.bin")
    whole = file.read_bytes()
    file.write_bytes(whole[:kept])
    file.with_name(f".killed.{file.name}").touch()
    assert load(root).images[0, 1, 1].tolist() == [10, 20, 30]
    assert [path.read_bytes() for path in image_cache.glob("*.bin")] == [whole]


def test_another_format_version_is_rebuilt(root, decoded, monkeypatch):
    load(root)
    monkeypatch.setattr("metaopt.data.cache.FORMAT_VERSION", -1)
    load(root)
    assert len(decoded) == 2


def test_a_set_past_the_limit_is_refused_before_decoding(root, decoded, monkeypatch):
    monkeypatch.setattr("metaopt.data.cache.MAX_BYTES", 11)
    with pytest.raises(UserError, match=r"the limit is .* Lower task\.image_size"):
        load(root)
    assert not decoded


def test_a_full_disk_is_refused_before_decoding(root, decoded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=11))
    with pytest.raises(UserError, match="a folder with more room"):
        load(root)
    assert not decoded


def test_an_unusable_cache_folder_names_the_setting(root, image_cache):
    image_cache.parent.touch()
    with pytest.raises(UserError, match="Set METAOPT_CACHE"):
        load(root)
