import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import metaopt as library

FORMAT_1 = Path(__file__).with_name("format_1")
OWN_RULE = """
from metaopt.optimizers import SGD

def build(**arguments):
    return SGD(**arguments)
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Importable, so that following a stored name would show."""
    (tmp_path / "own_rule.py").write_text(OWN_RULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_rule", None)


def test_format_1_still_opens(metaopt, result):
    """metaopt 0.1 wrote this sweep: one finished job, and one interrupted inside a problem. Never write it again."""
    sweep = Path(shutil.copytree(FORMAT_1, "sweep"))
    assert library.load(sweep / "0").name == "coordinatewise_lstm"
    metaopt("report sweep")
    assert "1 finished, 1 interrupted" in (sweep / "report.md").read_text()
    metaopt("evaluate checkpoint=sweep/0 logger=none run_dir=again")
    assert result(Path("again"))["validation"] == pytest.approx(result(sweep / "0")["validation"], rel=1e-4)
    metaopt("train resume=sweep/1")
    before, after = ((folder / "1/metrics.jsonl").read_text().splitlines() for folder in (FORMAT_1, sweep))
    assert after[:2] == before
    assert [json.loads(row)["update"] for row in after] == [1, 2, 3, 4]


def test_a_users_class_is_imported_only_when_typed(own_module, quadratics, metaopt, on_row):
    on_row(1, lambda: signal.raise_signal(signal.SIGINT))
    said = metaopt(
        f"train {quadratics} optimizer=sgd start=learned +optimizer._target_=own_rule.build run_dir=run", status=130
    )
    del sys.modules["own_rule"]
    assert "optimizer._target_=own_rule.build" in metaopt("train resume=run", status=2).err
    assert "own_rule" not in sys.modules
    metaopt("", *shlex.split(said.err.partition("Go on with: metaopt ")[2]))
    assert "own_rule" in sys.modules


def test_nothing_in_a_checkpoint_is_imported_or_resolved(own_module, trained, metaopt, monkeypatch):
    with safe_open(trained / "best.safetensors", "pt") as file:
        header = json.loads(file.metadata()["metaopt"])
    config = header["origin"]["config"]
    config["task"]["_target_"] = "own_rule.build"
    config["evaluation"]["baselines"] = ["own_rule.build"]
    config["hydra"] = {"searchpath": ["pkg://own_rule"]}
    config["data_dir"] = "${oc.env:PRIVATE}"
    monkeypatch.setenv("PRIVATE", "a private value")
    save_file(load_file(trained / "best.safetensors"), "odd", {"metaopt": json.dumps(header)})
    assert "never imported from a file" in metaopt("compare checkpoint=odd", status=2).err
    metaopt("compare checkpoint=odd task=quadratics logger=none run_dir=run")
    assert "a private value" not in Path("run/config.yaml").read_text()
    header["model"]["rule"]["name"] = "own_rule.build"
    save_file(load_file(trained / "best.safetensors"), "odd", {"metaopt": json.dumps(header)})
    assert "not registered" in metaopt("evaluate checkpoint=odd task=quadratics", status=2).err
    assert "own_rule" not in sys.modules


@pytest.mark.parametrize(
    "argument",
    [
        "+task._target_=own_rule.build",
        "evaluation.baselines=[{label:'\n',name:own_rule.build}]",
        "hydra.searchpath=[pkg://own_rule]",
        "--config-dir=.",
    ],
)
def test_nothing_in_a_sweeps_record_is_imported(argument, own_module, metaopt):
    Path("sweep.json").write_text(json.dumps({"format": 1, "command": "train", "arguments": [argument, "-m"]}))
    assert "never taken from a file" in metaopt("train resume=.", status=2).err
    assert "own_rule" not in sys.modules


def test_stored_imports_are_not_followed(metaopt, quadratics, tmp_path, monkeypatch):
    (tmp_path / "own_marker.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    metaopt(f"train {quadratics} imports=[own_marker] run_dir=run")
    (tmp_path / "imported").unlink()
    del sys.modules["own_marker"]
    metaopt("evaluate checkpoint=run logger=none")
    assert "imports=" in metaopt("train resume=run", status=2).err
    assert not (tmp_path / "imported").exists()
