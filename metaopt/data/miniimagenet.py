"""miniImageNet (Vinyals et al., 2016; split by Ravi and Larochelle, 2017), in the layouts that circulate."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from metaopt.data.cache import Classes, ClassImages, cached, decoders, warn_if_unusual
from metaopt.data.csv_lists import listed_images
from metaopt.data.images import ImageFormat
from metaopt.data.pickles import read_pickled_classes
from metaopt.data.sources import IMAGE_SUFFIXES, Folder, Source, find_folder
from metaopt.data.splits import class_folders, missing_splits, split_files
from metaopt.errors import UserError

_LAYOUTS = """These layouts are accepted, zipped or not:
  - train.csv, val.csv and test.csv (columns filename and label), with the images in images/
  - train/, val/ and test/, each with one folder of images per class
  - mini-imagenet-cache-{train,validation,test}.pkl
miniImageNet has no official download; docs/data.md says where to get it."""


def load_miniimagenet(data_dir: Path, size: int) -> dict[str, ClassImages]:
    image_format, folder = ImageFormat(size, channels=3), find(data_dir)
    splits = cached("miniimagenet", folder, image_format, partial(plan, folder.root, image_format))
    warn_if_unusual("miniImageNet", splits, classes=(64, 16, 20), per_class=600)
    return splits


def find(data_dir: Path) -> Folder:
    """`data_dir/miniimagenet`, however that is spelled, or `data_dir` itself."""
    root = find_folder(
        data_dir,
        name=r"mini[-_ ]?imagenet",
        contents=r"train(\.csv|\.zip)?|(processed_)?images(.*\.zip)?|mini[-_]?imagenet.*\.(pkl|zip)",
    )
    if root is None:
        raise UserError(
            f"There is no miniImageNet in {data_dir}. Put it in {data_dir / 'miniimagenet'}, "
            f"or set data_dir or METAOPT_DATA to its folder. {_LAYOUTS}"
        )
    return Folder(root, (*IMAGE_SUFFIXES, ".csv", ".pkl", ".zip"))


def plan(root: Path, image_format: ImageFormat, files: list[Source]) -> dict[str, Classes]:
    folders = class_folders(files)
    if not missing_splits(folders):
        return decoders(folders, image_format)
    pickles = split_files(files, ".pkl", prefix="mini-imagenet-cache-")
    if not missing_splits(pickles):
        return {split: _unpickled(file, image_format) for split, file in pickles.items()}
    tables = split_files(files, ".csv")
    if not missing_splits(tables):
        advice = "Add the missing images. Their names are not ImageNet's own, so they must come with the CSVs."
        return decoders(listed_images(tables, files, f"{advice} {_LAYOUTS}"), image_format)
    missing = missing_splits(max(folders.keys(), pickles.keys(), tables.keys(), key=len))
    raise UserError(f"{root} has no miniImageNet files for {missing}. {_LAYOUTS}")


def _unpickled(file: Source, image_format: ImageFormat) -> Classes:
    def fit(pixels: np.ndarray) -> np.ndarray:
        return image_format.fit(Image.fromarray(pixels))

    return {name: [partial(fit, image) for image in images] for name, images in read_pickled_classes(file).items()}
