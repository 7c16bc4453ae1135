import logging

import numpy as np
import pytest
from PIL import ExifTags, Image

from metaopt.data.image_folder import load_image_folder
from metaopt.errors import UserError


def load_all(root, size=2, **options):
    return load_image_folder(root, size, fractions=(1, 0, 0), **options)["train"]


def test_classes_are_divided_in_a_fixed_way(root, paint):
    names = ["bike", "boat", "bus", "car", "train"]
    for shade, name in enumerate(names):
        paint(root / name / "1.png", (shade, 0, 0))
    splits = load_image_folder(root, 2)
    assert [split.names for split in splits.values()] == [("bike", "bus", "train"), ("boat",), ("car",)]
    for split in splits.values():
        assert split.images[:, 0, 0, 0].tolist() == [names.index(name) for name in split.names]


def test_split_folders_are_kept(root, paint):
    for shade, path in enumerate(
        ["Train/a/1.png", "Train/a/more/2.png", "Train/b/1.png", "val/c/1.png", "test/d/1.png"]
    ):
        paint(root / path, (shade, 0, 0))
    splits = load_image_folder(root, 3)
    assert {split: (images.names, images.counts) for split, images in splits.items()} == {
        "train": (("a", "b"), (2, 1)),
        "validation": (("c",), (1,)),
        "test": (("d",), (1,)),
    }
    assert splits["train"].images.shape == (3, 3, 3, 3)
    assert splits["test"].images[0, 0, 0].tolist() == [4, 0, 0]


def test_names_as_people_type_them(root, paint):
    paths = [
        "red fox/photo (1).jfif",
        "red fox/v1.2.Jpeg",
        "猫/图.png",
        "cafe\u0301 [old]/1.png",
        "caf\u00e9 [old]/2.png",
    ]
    for path in paths:
        paint(root / "my [set] é" / path, "red", format="JPEG")
    split = load_all(root / "my [set] é")
    assert (split.names, split.counts) == (("café [old]", "red fox", "猫"), (2, 2, 1))


def test_clutter_is_skipped_and_links_are_followed(root, tmp_path, paint):
    paint(root / "cat" / "1.JPG", "red")
    paint(tmp_path / "elsewhere" / "1.png", "red")
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "cat" / "loop").symlink_to(root)
    for clutter in ["cat/._1.JPG", "cat/Thumbs.db", "__MACOSX/cat/1.jpg", ".git/1.png", "cover.png"]:
        (root / clutter).parent.mkdir(parents=True, exist_ok=True)
        (root / clutter).write_text("clutter")
    split = load_all(root)
    assert (split.names, split.counts) == (("cat", "dog"), (1, 1))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("image", "shade"),
    [
        (Image.new("L", (3, 3), 70), 70),
        (Image.new("1", (3, 3), 1), 255),
        (Image.new("RGBA", (3, 3), (0, 0, 0, 0)), 255),
        (Image.new("LA", (3, 3), (0, 204)), 51),
        (Image.new("RGB", (3, 3), (51, 51, 51)).convert("P"), 51),
        (Image.fromarray(np.full((3, 3), 0x8040, np.uint16)), 128),
    ],
)
def test_every_colour_mode_becomes_eight_bit(root, paint, image, shade, channels):
    paint(root / "cat" / "1.png", image)
    assert load_all(root, channels=channels).images.tolist() == np.full((1, 2, 2, channels), shade).tolist()


def test_exif_rotation_is_applied(root, paint):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paint(root / "cat" / "1.png", Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), exif=exif)
    assert load_all(root, channels=1).images[0, :, :, 0].tolist() == [[3, 1], [4, 2]]


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: b"", lambda data: b"<html>"])
def test_a_damaged_image_is_named_and_nothing_is_cached(root, image_cache, paint, damage):
    file = root / "cat" / "1.png"
    paint(file, "red")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=r"Cannot read .*1\.png.*Fetch it again"):
        load_all(root)
    assert not list(image_cache.glob("*.bin"))


def test_a_huge_image_is_refused(root, paint, monkeypatch):
    paint(root / "cat" / "1.png", "red")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5)
    with pytest.raises(UserError, match=r"1\.png has too many pixels"):
        load_all(root)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["1.png"], {}, "has no class folders"),
        (["train/a/1.png", "test/b/1.png"], {}, "no class folders for validation"),
        (
            ["train/a/1.png", "val/b/1.png", "test/a/1.png"],
            {},
            r"train and test splits .* share classes \(1, such as a",
        ),
        (["train/Cat/1.png", "val/b/1.png", "test/cat /1.png"], {}, r"share classes \(1, such as Cat"),
        ([], {"size": 0}, "between 1 and 1024"),
        ([], {"size": 1025}, "between 1 and 1024"),
        ([], {"channels": 2}, "cannot have 2 channels"),
        ([], {"fractions": (0.8, 0.2, 0.2)}, "add up to 1"),
        ([], {"fractions": (1.2, -0.2, 0)}, "not negative"),
    ],
)
def test_bad_input_is_explained(root, paint, paths, options, message):
    for path in paths:
        paint(root / path, "red")
    with pytest.raises(UserError, match=message):
        load_image_folder(root, **{"size": 2, **options})


def test_a_missing_root_is_explained(root):
    with pytest.raises(UserError, match=r"absent is not a folder\. Set task\.root"):
        load_all(root / "absent")


def shades(root):
    """Each split's classes, with the shade of each image."""
    splits = load_image_folder(root, size=1, channels=1)
    return {
        name: dict(zip(x.names, map(list, np.split(x.images.flatten(), np.cumsum(x.counts))), strict=False))
        for name, x in splits.items()
    }


@pytest.mark.parametrize(
    ("path", "header", "row"),
    [
        ("archive/data/{split}/{label}/{n}.png", None, None),
        ("images/{label}{n}.png", "filename,label", "{label}{n}.png,{label}"),
        ("{split}/{label} {n}.png", "id;Class Name", "{label}\xa0{n};{label}"),
        ("images/{label}/{n}.png", "id,path,category", "0,C:\\data\\{label}\\{n}.png,{label}"),
        ("images/{label}/{n}.png", "label,image", "{label},{n}.png"),
    ],
)
def test_other_layouts_load_like_split_folders(root, paint, path, header, row):
    expected = {"train": {"a": [1, 2], "é": [3, 4]}, "validation": {"c": [5, 6]}, "test": {"d": [7, 8]}}
    for split, classes in expected.items():
        lines = [header]
        for label, values in classes.items():
            for n, value in enumerate(values):
                paint(root / path.format(split=split, label=label.replace("é", "e\u0301"), n=n), (value,) * 3)
                lines.append(row and row.format(label=label, n=n))
        if header:
            (root / f"{split}.csv").write_text("\n".join(lines), encoding="utf-8")
    assert shades(root) == expected


def test_one_csv_is_divided_like_class_folders_and_yields_to_them(root, paint):
    for n in range(10):
        paint(root / "flat" / f"{n}.png", (n,) * 3)
        paint(root / "folders" / f"c{n}" / "1.png", (n,) * 3)
    (root / "flat" / "labels.csv").write_text("file,class\n" + "".join(f"{n}.png,c{n}\n" for n in range(10)))
    (root / "folders" / "notes.csv").write_text("who,when")
    assert shades(root / "flat") == shades(root / "folders")


def test_validation_classes_come_from_training_if_there_are_none(root, paint):
    for path in [*(f"train/{n}" for n in range(5)), "test/5"]:
        paint(root / path / "1.png", "red")
    splits = shades(root)
    assert list(map(len, splits.values())) == [4, 1, 1] and list(splits["test"]) == ["5"]


def test_images_that_would_be_lost_or_black_are_named(root, paint, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("metaopt"), "propagate", True)
    paint(root / "cat" / "1.tif", Image.new("F", (2, 2), 0.5), format="TIFF")
    (root / "cat" / "2.HEIC").touch()
    with pytest.raises(UserError, match=r"1\.tif holds floats up to 0\.5"):
        load_all(root)
    assert "2.HEIC are skipped" in caplog.text


OWN_SPLIT = {"train": {"a": [0], "b": [1], "c": [2], "d": [3]}, "validation": {"e": [4]}, "test": {"f": [5]}}


@pytest.mark.parametrize("path", ["{label}/{label}.png", "images/{label}.png"])
@pytest.mark.parametrize("table", ["{split}.csv", "all.csv"])
def test_tables_that_divide_the_classes_are_followed(root, paint, path, table):
    for split, classes in OWN_SPLIT.items():
        for label, (value,) in classes.items():
            paint(root / path.format(label=label), (value,) * 3)
            with (root / table.format(split=split)).open("a") as file:
                file.write(f"filename,label,Split\n{label}.png,{label},{split.title()}\n")
    assert shades(root) == OWN_SPLIT
    if table == "all.csv":
        (root / table).write_text((root / table).read_text().replace("Test", "novel"))
        with pytest.raises(UserError, match="line 12: the split is not"):
            shades(root)


def test_a_split_of_images_and_not_of_classes_is_passed_over(root, paint):
    for n in range(20):
        paint(root / f"c{n // 2}" / f"{n}.png", (n,) * 3)
    before = shades(root)
    rows = (f"{n}.png,c{n // 2},{'test' if n % 2 else 'train'}\n" for n in range(20))
    (root / "all.csv").write_text("filename,label,split\n" + "".join(rows))
    assert shades(root) == before


def test_a_bare_name_is_the_image_of_its_own_split(root, paint):
    for value, (split, folder) in enumerate({"train": "train_images", "val": "val", "test": "test/test"}.items()):
        paint(root / folder / "0.png", (value,) * 3)
        (root / f"{split}.csv").write_text(f"filename,label\n0.png,c{value}")
    assert shades(root) == {"train": {"c0": [0]}, "validation": {"c1": [1]}, "test": {"c2": [2]}}
    (root / "val" / "0.png").rename(root / "train_images" / "1.png")
    with pytest.raises(UserError, match="listed twice, first in"):
        shades(root)
