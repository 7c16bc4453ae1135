import os
import pickle
from collections import defaultdict

import numpy as np
import pytest

from metaopt.data.miniimagenet import load_miniimagenet
from metaopt.errors import UserError

# The shade of red of each image, by split and class.
SHADES = {
    "train": {"n00000002": [30], "n00000001": [10, 20]},
    "val": {"n00000003": [40]},
    "test": {"n00000004": [50]},
}
PICKLE = "mini-imagenet-cache-{}.pkl"


def rows(split):
    return [(f"{label}{shade:08}.jpg", label, shade) for label, shades in SHADES[split].items() for shade in shades]


def write_csvs(folder, paint, subfolder=""):
    (folder / subfolder).mkdir(parents=True, exist_ok=True)
    for split in SHADES:
        lines = ["filename,label", *(f"{name},{label}" for name, label, _ in rows(split))]
        (folder / subfolder / f"{split}.csv").write_text("\n".join(lines))
        for name, _, shade in rows(split):
            paint(folder / "images" / name, (shade, 1, 2))


def write_class_folders(folder, paint):
    for split in SHADES:
        for name, label, shade in rows(split):
            paint(folder / split / label / name, (shade, 1, 2))


def write_pickles(folder, protocol=4, middle="validation", number=int):
    for split in SHADES:
        class_dict = defaultdict(list)
        for row, (_, label, _) in enumerate(rows(split)):
            class_dict[label].append(number(row))
        images = np.array([np.full((4, 4, 3), (shade, 1, 2)) for *_, shade in rows(split)], np.uint8)
        content = pickle.dumps({"image_data": images, "class_dict": class_dict}, protocol)
        (folder / PICKLE.format(middle if split == "val" else split)).write_bytes(content)


def contents(data_dir):
    splits = load_miniimagenet(data_dir, 2)
    assert all(split.images.shape[1:] == (2, 2, 3) for split in splits.values())
    return {name: (split.names, split.counts, split.images[:, 0, 0].tolist()) for name, split in splits.items()}


EXPECTED = {
    "train": (("n00000001", "n00000002"), (2, 1), [[10, 1, 2], [20, 1, 2], [30, 1, 2]]),
    "validation": (("n00000003",), (1,), [[40, 1, 2]]),
    "test": (("n00000004",), (1,), [[50, 1, 2]]),
}


@pytest.mark.parametrize("folder", ["", "miniimagenet", "miniImageNet", "mini-imagenet", "Mini_ImageNet"])
@pytest.mark.parametrize(("subfolder", "zipped"), [("", False), ("splits/ravi", True)])
def test_csvs_with_flat_images(root, paint, pack, folder, subfolder, zipped):
    write_csvs(root / folder, paint, subfolder)
    if zipped:
        pack(root / folder / "images")
    assert contents(root) == EXPECTED


def test_a_zip_beside_its_unpacked_copy_counts_once(root, paint, pack):
    write_class_folders(root, paint)
    pack(root / "train")
    write_class_folders(root, paint)
    assert contents(root) == EXPECTED


def test_class_folders_load_with_a_warning_that_the_set_is_partial(root, paint, caplog):
    write_class_folders(root / "processed_images", paint)
    assert contents(root) == EXPECTED
    assert "has 3 images in 2 classes, not the usual 64 classes of 600" in caplog.text


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize(("middle", "number"), [("validation", int), ("val", np.int64)])
def test_pickles(root, protocol, middle, number):
    write_pickles(root, protocol, middle, number)
    assert contents(root) == EXPECTED


def test_a_pickle_runs_no_code(root):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(root / "ran"),)

    write_pickles(root)
    (root / PICKLE.format("test")).write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(UserError, match=r"test\.pkl asks for \w+\.mkdir"):
        contents(root)
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        [1, 2],
        {"image_data": np.zeros((1, 2, 2, 3)), "class_dict": {"a": [0]}},
        {"image_data": np.zeros((1, 2, 2, 3), np.uint8), "class_dict": {"a": [1]}},
    ],
)
def test_a_pickle_of_something_else_is_explained(root, content):
    write_pickles(root)
    (root / PICKLE.format("test")).write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match=r"test\.pkl is not a miniImageNet cache"):
        contents(root)


@pytest.mark.parametrize("name", ["images.zip", "test.csv", PICKLE.format("test")])
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"", lambda data: b"<!DOCTYPE html>\n<html>"])
def test_a_bad_download_is_named_and_nothing_is_cached(root, image_cache, paint, pack, name, damage):
    if name.endswith(".pkl"):
        write_pickles(root)
    else:
        write_csvs(root, paint)
        pack(root / "images")
    (root / name).write_bytes(damage((root / name).read_bytes()))
    with pytest.raises(UserError, match=f"{name}.*etch it again"):
        contents(root)
    assert not list(image_cache.glob("*.bin"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffilename,label\r\n{0},{1}\r\n",
        "Test split\n\nFile Name;LABEL\n;\n{0};{1}\n\n",
        'label\tnote\tfilename\n"{1}"\ta, b\t {0} \n',
        "filename,label\n# the first class\nimages\\{0},{1}\nfilename,label\n",
    ],
)
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_csvs_as_people_save_them(root, paint, text, case):
    write_csvs(root, paint)
    (root / "test.csv").write_bytes(case(text.format(*rows("test")[0])).encode())
    assert contents(root) == EXPECTED


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("{0},{1}", "utf-8", "no header line"),
        ("filename,label\n{0},{1}", "utf-16", "Save it as UTF-8"),
        ("filename,label\n{0},", "utf-8", "line 2: the row is incomplete"),
        ("filename,label\n{0},{1}\n{0},{1}", "utf-8", "line 3: .* is listed twice"),
        ("filename,label\nabsent.jpg,{1}", "utf-8", "lists absent.jpg, which is not in"),
        ("filename,label\n{0},n00000003", "utf-8", "validation and test splits .* share classes"),
    ],
)
def test_a_bad_csv_is_explained(root, paint, text, encoding, message):
    write_csvs(root, paint)
    (root / "test.csv").write_text(text.format(*rows("test")[0]), encoding)
    with pytest.raises(UserError, match=message):
        contents(root)


def test_two_sets_of_csvs_are_not_guessed_between(root, paint):
    write_csvs(root, paint, "splits/ravi")
    write_csvs(root, paint, "splits/other")
    with pytest.raises(UserError, match=r"Cannot choose between .*other.* and .*ravi"):
        contents(root)


def test_a_missing_set_or_split_lists_the_layouts(root, paint):
    write_csvs(root / "birds", paint)
    with pytest.raises(UserError, match=r"(?s)no miniImageNet in .*train\.csv.*per class.*\.pkl"):
        contents(root)
    (root / "birds" / "val.csv").unlink()
    with pytest.raises(UserError, match=r"files for validation\. These layouts are accepted"):
        contents(root / "birds")


def test_the_real_set(real_data):
    splits = load_miniimagenet(real_data("miniimagenet"), 84)
    assert [split.counts for split in splits.values()] == [(600,) * classes for classes in (64, 16, 20)]
    assert [split.names[0] for split in splits.values()] == ["n01532829", "n01855672", "n01930112"]
    assert splits["test"].images.shape == (12_000, 84, 84, 3)
