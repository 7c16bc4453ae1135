import json

import numpy as np
import pytest
import yaml


@pytest.fixture
def loss_score():
    def make(final_loss=0.25, **more):
        figures = {"final_loss": final_loss, "ci95": 0.012, "mean_loss": 0.48, "mean_loss_ci95": 0.021}
        return figures | {"problems": 64, "steps": 100, "split": "test", "diverged": 0} | more

    return make


@pytest.fixture
def falling():
    def make(rate, steps=100):
        mean = 0.05 + 2.3 * np.exp(-rate * np.arange(steps + 1))
        return {"mean": mean.tolist(), "ci95": (0.08 * mean).tolist()}

    return make


@pytest.fixture
def make_run(tmp_path):
    """Writes a run's folder. With `status=None` the run was killed."""

    def make(name="run", config=None, status="finished", details=None, metrics=None, **result):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        settings = {"task": {"name": "quadratics"}, "seed": 0, "run_dir": str(folder)} | (config or {})
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        if status:
            (folder / "result.json").write_text(json.dumps({"format": 1, "status": status} | result))
        if details:
            (folder / "details.json").write_text(json.dumps({"format": 1} | details))
        if metrics:
            (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
        return folder

    return make


@pytest.fixture
def make_sweep(tmp_path, make_run):
    def make(jobs, arguments=()):
        folder = tmp_path / "sweep"
        folder.mkdir()
        (folder / "sweep.json").write_text(json.dumps({"format": 1, "arguments": list(arguments)}))
        for index, job in enumerate(jobs):
            make_run(f"sweep/{index}", **job)
        return folder

    return make
