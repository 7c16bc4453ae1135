import shutil
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from PIL import Image

from metaopt.data.omniglot import _split_of, load_omniglot
from metaopt.errors import UserError

CHARACTERS = {
    "images_background": ["Gurmukhi/character41", "Gurmukhi/character42"],
    "images_evaluation": ["Hebrew/character01"],
}


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """Stands in for the network, which serves the files in the returned dict and no others."""
    served = {}

    def download_url(url, folder, name, md5):
        assert url.endswith(name)
        if name not in served:
            Path(folder, name).write_text("cut off")
            raise URLError("no route")
        shutil.copy(served.pop(name), Path(folder, name))

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download_url)
    return served


@pytest.fixture
def folder(root, paint):
    """Two drawings per character, with ink in the top left corner."""
    paper = np.ones((8, 8), bool)
    paper[:4, :4] = False
    for half, characters in CHARACTERS.items():
        for character in characters:
            for name in ("01.png", "02.png"):
                paint(root / "omniglot-py" / half / character / name, Image.fromarray(paper))
    return root / "omniglot-py"


def write_lists(folder, **lists):
    (folder / "splits" / "vinyals").mkdir(parents=True)
    for split, character in lists.items():
        (folder / "splits" / "vinyals" / f"{split}.txt").write_text(f"{character}/rot000\n{character}/rot090\n\n")


def characters(data_dir):
    return [sorted({name[:-7] for name in split.names}) for split in load_omniglot(data_dir, 2).values()]


@pytest.mark.parametrize("zipped", [False, True])
def test_rotations_are_classes_of_inverted_images(root, folder, pack, zipped):
    if zipped:
        pack(folder / "images_evaluation")
    split = load_omniglot(root, 8)["validation"]
    assert split.names == tuple(f"Hebrew/character01/rot{angle}" for angle in ("000", "090", "180", "270"))
    assert split.counts == (2, 2, 2, 2)
    assert split.images.shape == (8, 8, 8, 1)
    corners = split.images[::2, ::7, ::7].reshape(4, 4)
    assert corners.tolist() == [[255, 0, 0, 0], [0, 0, 255, 0], [0, 0, 0, 255], [0, 255, 0, 0]]


def test_resizing_is_antialiased(folder):
    assert load_omniglot(folder, 1)["train"].images.ravel().tolist() == pytest.approx([64] * 8, abs=1)


def test_the_split_without_lists(root, folder):
    assert characters(root) == [["Gurmukhi/character41"], ["Hebrew/character01"], ["Gurmukhi/character42"]]


def test_lists_decide_the_split(root, folder):
    write_lists(folder, train="Hebrew/character01", val="Gurmukhi/character42", test="Gurmukhi/character41")
    assert characters(root) == [["Hebrew/character01"], ["Gurmukhi/character42"], ["Gurmukhi/character41"]]


@pytest.mark.parametrize(
    ("test_list", "message"),
    [
        ({}, "none for test"),
        ({"test": "Latin/character01"}, r"test\.txt lists 'Latin/character01', which is not among the images"),
        ({"test": "Hebrew/character01"}, "share classes"),
    ],
)
def test_bad_lists_are_explained(root, folder, test_list, message):
    write_lists(folder, train="Hebrew/character01", val="Gurmukhi/character42", **test_list)
    with pytest.raises(UserError, match=message):
        characters(root)


def test_only_the_missing_half_is_downloaded(root, folder, tmp_path, pack, downloads):
    downloads["images_evaluation.zip"] = pack(folder / "images_evaluation").rename(tmp_path / "served.zip")
    assert characters(root)[1] == ["Hebrew/character01"]
    assert (folder / "images_evaluation.zip").exists()


def test_a_failed_download_says_what_to_save_where_and_is_not_kept(root):
    with pytest.raises(UserError, match=r"no route.*Save it as .*omniglot-py.images_background\.zip"):
        characters(root)
    assert not list(root.rglob("*.zip"))


def test_the_real_set_has_the_built_in_split(real_data):
    splits = load_omniglot(real_data("omniglot-py"), 28)
    assert [split.counts for split in splits.values()] == [(20,) * 4 * count for count in (1028, 172, 423)]
    for name, split in splits.items():
        assert {_split_of(rotation[:-7]) for rotation in split.names} == {name}
    assert 10 < splits["validation"].images.mean() < 40
