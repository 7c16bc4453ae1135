import json
import os
import struct
import subprocess
import sys
from unittest.mock import patch

import pytest
import wandb
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record

from metaopt.reporting.loggers import WandbLogger, _choose_mode

BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def logged_out(tmp_path, monkeypatch):
    """A user with an empty home and no W&B settings."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("WANDB_", "XDG_"))}
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, kept | {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}, clear=True):
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        yield
        wandb.teardown()


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "metaopt"]


def records(folder):
    """Reads W&B's files, which are LevelDB logs of protobuf records, oldest first."""
    found = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        content, at, payload = path.read_bytes(), HEADER, b""
        while at + HEADER <= len(content):
            if BLOCK - at % BLOCK < HEADER:
                at += BLOCK - at % BLOCK
                continue
            _, length, kind = struct.unpack_from("<IHB", content, at)
            payload += content[at + HEADER : at + HEADER + length]
            at += HEADER + length
            if kind in (1, 4):  # A whole record, or its last part.
                found.append(Record.FromString(payload))
                payload = b""
    return found


def of_kind(folder, kind):
    return [getattr(record, kind) for record in records(folder) if record.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def summary(folder):
    return values(item for record in of_kind(folder, "summary") for item in record.update)


def test_a_logged_out_user_gets_a_whole_offline_run_in_silence(tmp_path, loss_score, capfd, caplog):
    files = [tmp_path / name for name in ("curves.png", "paths.gif", "best.safetensors")]
    for file in files[:2]:
        Image.new("RGB", (4, 4)).save(file)
    files[2].write_bytes(b"weights")
    logger = WandbLogger(tmp_path, {"trainer": {"unroll": 20}}, "abc", "p", "team", "g", "n", ["t"])
    logger.log({"pretraining/update": 1, "pretraining/meta_loss": 2.0})
    logger.log({"update": 50, "meta_loss": 0.7, "grad_norm": None, "validation": 0.6})
    scores = {"lstm": loss_score(), "adam": loss_score(None, lr=0.03)}
    logger.close({"status": "finished", "validation": 0.5, "scores": scores}, files)

    run = of_kind(tmp_path, "run")[0]
    assert (run.run_id, run.project, run.entity, run.run_group, run.display_name) == ("abc", "p", "team", "g", "n")
    assert list(run.tags) == ["t"]
    assert values(run.config.update)["trainer"] == {"unroll": 20}
    axes = {metric.name: metric.step_metric for metric in of_kind(tmp_path, "metric")}
    assert (axes["meta_loss"], axes["pretraining/meta_loss"]) == ("update", "pretraining/update")
    _, row, media = (values(history.item) for history in of_kind(tmp_path, "history"))
    assert (row["update"], row["meta_loss"], "grad_norm" in row) == (50, 0.7, False)
    assert (media["plots/curves.png.format"], media["plots/paths.gif.format"]) == ("png", "gif")
    table = json.loads(next(tmp_path.glob("wandb/offline-run-*/files/media/table/*")).read_text())
    assert table["columns"][:3] == ["method", "final loss", "final loss ci95"]
    assert [row[:2] for row in table["data"]] == [["lstm", 0.25], ["adam", None]]
    (model,) = (artifact for artifact in of_kind(tmp_path, "artifact") if artifact.type == "model")
    assert [entry.path for entry in model.manifest.contents] == ["best.safetensors"]
    assert (summary(tmp_path)["status"], summary(tmp_path)["validation"]) == ("finished", 0.5)
    assert of_kind(tmp_path, "exit")[0].exit_code == 0
    assert (*capfd.readouterr(), said(caplog)) == ("", "", [])


def test_runs_in_one_process_keep_their_own_metrics_and_outcomes(tmp_path):
    statuses = ["diverged", "interrupted", "failed"]
    loggers = [WandbLogger(tmp_path / status, {}, status, mode="offline") for status in statuses]
    for index, logger in enumerate(loggers):
        logger.log({"update": index})
    for index, (status, logger) in enumerate(zip(statuses, loggers, strict=True)):
        logger.close({"status": status}, [])
        assert [values(row.item)["update"] for row in of_kind(tmp_path / status, "history")] == [index]
        assert summary(tmp_path / status)["status"] == status
        assert of_kind(tmp_path / status, "exit")[0].exit_code == 1


def test_resuming_keeps_the_id_and_the_earlier_part(tmp_path):
    for update, status in enumerate(["interrupted", "finished"]):
        logger = WandbLogger(tmp_path, {}, "same")
        logger.log({"update": update})
        logger.close({"status": status}, [])
    assert {run.run_id for run in of_kind(tmp_path, "run")} == {"same"}
    assert [values(row.item)["update"] for row in of_kind(tmp_path, "history")] == [0, 1]


def test_a_sweep_agent_sets_the_id_and_hides_no_section(tmp_path):
    (tmp_path / "swept.yaml").write_text("optimizer: {value: adam}\ntrainer.unroll: {value: 10}\n")
    os.environ.update(WANDB_SWEEP_ID="s", WANDB_RUN_ID="given", WANDB_SWEEP_PARAM_PATH=str(tmp_path / "swept.yaml"))
    config = {"optimizer": {"lr": 0.1}, "trainer": {"unroll": 10}}
    WandbLogger(tmp_path, config, "ours", mode="offline").close({"status": "finished"}, [])
    run = of_kind(tmp_path, "run")[0]
    logged = values([*run.config.update, *(item for change in of_kind(tmp_path, "config") for item in change.update)])
    assert run.run_id == "given"
    assert (logged["optimizer"], logged["optimizer_config"]) == ("adam", {"lr": 0.1})
    assert logged["trainer.unroll"] == logged["trainer"]["unroll"] == 10


@pytest.mark.parametrize(
    ("mode", "environment", "logged_in", "expected", "warnings"),
    [
        ("auto", {}, False, "offline", 0),
        ("auto", {}, True, "online", 0),
        ("auto", {"WANDB_MODE": "offline"}, True, "offline", 0),
        ("auto", {"WANDB_MODE": "disabled"}, True, "disabled", 0),
        ("auto", {"WANDB_SWEEP_ID": "s"}, True, "online", 0),
        ("auto", {"WANDB_SWEEP_ID": "s"}, False, "offline", 1),
        ("offline", {"WANDB_MODE": "online"}, True, "offline", 0),
        ("online", {}, False, "offline", 1),
    ],
)
def test_the_mode(mode, environment, logged_in, expected, warnings, monkeypatch, caplog):
    os.environ.update(environment)
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: logged_in and not prompt and not verify)
    assert (_choose_mode(mode), len(said(caplog))) == (expected, warnings)


def test_a_missing_wandb_costs_one_line(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    logger = WandbLogger(tmp_path, {}, "abc")
    logger.log({"update": 1})
    logger.close({"status": "finished"}, [])
    assert [(record.name, record.levelname) for record in caplog.records] == [("metaopt", "WARNING")]


def test_failures_on_the_way_cost_one_line_and_leave_the_true_outcome(tmp_path, caplog):
    logger = WandbLogger(tmp_path, {}, "abc")
    for update in range(3):
        logger.log({"update": update, "unloggable": object()})
    logger.close({"status": "diverged"}, [tmp_path / "missing.safetensors"])
    assert [len(line.splitlines()) for line in said(caplog)] == [1]
    assert (summary(tmp_path)["status"], of_kind(tmp_path, "exit")[0].exit_code) == ("diverged", 1)


def test_the_run_after_a_dead_wandb_process_is_logged(tmp_path, caplog):
    logger = WandbLogger(tmp_path / "first", {}, "first")
    helper = wandb.setup().ensure_service()._proc._process
    helper.kill()
    helper.wait()
    logger.log({"update": 1})
    logger.close({"status": "finished"}, [])
    WandbLogger(tmp_path / "second", {}, "second").close({"status": "finished"}, [])
    assert len(said(caplog)) == 1
    assert summary(tmp_path / "second")["status"] == "finished"


def test_reporting_imports_no_heavy_library():
    code = "import sys, metaopt.reporting.loggers, metaopt.reporting.report; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "hydra", "wandb", "matplotlib.pyplot"} & set(loaded)
