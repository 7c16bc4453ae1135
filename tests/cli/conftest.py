import json
import os
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from metaopt.cli import job
from metaopt.cli.main import main

SMALL = "trainer.updates=6 trainer.meta_batch=2 trainer.validate_every=2 trainer.validation_tasks=2 trainer.log_every=1"
SCORING = "evaluation.tasks=3 evaluation.tuning_tasks=2 evaluation.baselines=[] device=cpu logger=none"


@pytest.fixture(scope="session")
def quadratics():
    """Problems last three updates, so most saves fall inside one."""
    return f"{SMALL} {SCORING} task=quadratics task.dimension=3 trainer.horizon=6 trainer.unroll=2 evaluation.steps=6"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for split, name in ((split, name) for split in ("train", "val", "test") for name in "abc"):
        (folder := root / split / f"{split}_{name}").mkdir(parents=True)
        pattern = random.integers(0, 156, (8, 8))
        for number in range(4):
            Image.fromarray((pattern + random.integers(0, 100, (8, 8))).astype(np.uint8)).save(folder / f"{number}.png")
    return root


@pytest.fixture(scope="session")
def episodes(images):
    task = f"task=image_folder task.root={images} task.ways=2 task.shots=1 task.queries=2 task.precision=float32"
    network = "task.image_size=8 task.channels=1 optimizee=mlp optimizee.width=4 optimizee.init_std=0.3"
    return f"{SMALL} {SCORING} {task} {network} trainer.horizon=2 evaluation.steps=2"


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    """An empty home and working folder, and no W&B login."""
    kept = {key: x for key, x in os.environ.items() if not key.startswith(("WANDB_", "XDG_", "METAOPT_"))}
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, kept | {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}, clear=True):
        yield


@pytest.fixture
def metaopt(capsys):
    """Runs a command line and checks its exit status. Pictures cost more than these runs, so they are on request."""

    def run(line, *more, status=0, pictures=False):
        capsys.readouterr()
        with patch.object(job, "draw", job.draw if pictures else lambda folder: []):
            found = main([*line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        assert found == status, err
        assert "Traceback" not in err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory, quadratics):
    """An unbroken run on quadratics, not to be changed."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", *quadratics.split(), f"run_dir={folder}"]) == 0
    return folder


@pytest.fixture
def result():
    """Without its timings, which never repeat."""
    return lambda folder: json.loads((folder / "result.json").read_text(), object_hook=_untimed)


def _untimed(record):
    return {key: x for key, x in record.items() if key != "seconds"}


@pytest.fixture
def numbers(result):
    """All that a run computed, bit for bit, without its timings."""

    def read(folder):
        found = {key: result(folder).get(key) for key in ("status", "updates", "validation", "scores", "skipped")}
        for path in folder.rglob("*.safetensors"):
            found[path.relative_to(folder)] = {name: x.numpy().tobytes() for name, x in load_file(path).items()}
        for path in folder.rglob("metrics.jsonl"):
            found[path.relative_to(folder)] = [_untimed(json.loads(x)) for x in path.read_text().splitlines()]
        return found

    return read


@pytest.fixture
def contents():
    return lambda folder: {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def on_row(monkeypatch):
    """Calls `action` once, when a run logs its n-th row of metrics from now."""

    def arrange(n, action, logger=job.Logger):
        rows, log = [], logger.log

        def counting(self, metrics):
            log(self, metrics)
            rows.append(metrics)
            if len(rows) == n:
                action()

        monkeypatch.setattr(logger, "log", counting)

    return arrange
