import os
import shutil
import zipfile
from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture
def image_cache(tmp_path, monkeypatch):
    """An empty cache; gives the folder that decoded images go to."""
    monkeypatch.setenv("METAOPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "images"


@pytest.fixture
def root(tmp_path, image_cache):
    """An empty data folder, with an empty cache."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def paint():
    """Saves an image, or a plain one of the given colour."""

    def save(path, content, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        image = content if isinstance(content, Image.Image) else Image.new("RGB", (6, 4), content)
        image.save(path, **{"format": "PNG", **options})

    return save


@pytest.fixture
def pack():
    """Replaces a folder by a zip of it."""

    def replace(folder):
        with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
            for path in folder.rglob("*"):
                archive.write(path, path.relative_to(folder.parent))
        shutil.rmtree(folder)
        return folder.with_suffix(".zip")

    return replace


@pytest.fixture
def real_data():
    """Gives $METAOPT_DATA if it holds the named set, and skips the test otherwise."""

    def find(name):
        folder = os.environ.get("METAOPT_DATA")
        if not folder or not Path(folder, name).is_dir():
            pytest.skip(f"$METAOPT_DATA does not hold {name}")
        return Path(folder)

    return find
