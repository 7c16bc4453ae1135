import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
PACKAGES = {"metaopt": "metaopt", "configs": "metaopt_configs"}


def test_a_wheel_holds_every_module_config_and_trained_rule(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    (source / "metaopt/trained").mkdir(exist_ok=True)
    (source / "metaopt/trained/another.safetensors").touch()
    expected = {
        f"{package}/{path.relative_to(source / name).as_posix()}"
        for name, package in PACKAGES.items()
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    (site / "metaopt_configs/experiment/only_here.yaml").write_text("# @package _global_\nseed: 7")
    command = [sys.executable, "-m", "metaopt", "train", "experiment=only_here", "--cfg", "job"]
    config = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert yaml.safe_load(config)["seed"] == 7
