import csv
import json
import shlex
import shutil
import signal
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml
from filelock import FileLock

from metaopt.cli import commands, rows
from metaopt.cli.composing import CommandLine
from metaopt.cli.reproduce import Paper
from metaopt.cli.usage import options

OUT = Path("out")


@pytest.fixture
def paper(quadratics):
    contents = {
        "title": "A <b>paper</b>",
        "budgets": {"small": [], "large": ["trainer.updates=8"]},
        "runs": {
            "broken": {"overrides": [*quadratics.split(), "optimizer.width=-1"]},
            "after_broken": {"command": "evaluate", "overrides": ["checkpoint=@broken"]},
            "lstm": {"overrides": quadratics.split(), "minutes": {"small": 3}},
            "wider": {
                "command": "compare",
                "overrides": ["checkpoint=@lstm/best.safetensors", "task.dimension=4", "optimizers=[sgd]"],
                "minutes": {"small": 4},
            },
        },
        "tables": [
            {"title": "Losses", "figure": "loss", "rows": {"LSTM": {"run": "lstm"}, "Broken": {"run": "broken"}}},
            {"title": "Ratios", "figure": "ratio", "rows": {"Wider": {"run": "wider", "published": 0.01}}},
        ],
    }
    Path("mine/paper").mkdir(parents=True)
    Path("mine/paper/tiny.yaml").write_text(yaml.safe_dump(contents, sort_keys=False))
    return "reproduce paper=mine/paper/tiny.yaml run_dir=out logger=none device=cpu"


def cells():
    return {row["row"]: row for row in csv.DictReader((OUT / "report.csv").read_text().splitlines())}


def test_rows_resume_share_a_folder_and_say_what_made_them(paper, metaopt, on_row, result, contents):
    on_row(2, lambda: signal.raise_signal(signal.SIGINT))
    said = metaopt(f"{paper} rows=[wider]", status=130)
    assert said.err.startswith("Expected time at budget=small: 7 min.")
    metaopt("", *shlex.split(said.err.partition("Go on with: metaopt ")[2]), "rows=[lstm]")
    assert cells()["Wider"]["outcome"] == "not run"

    before = contents(OUT / "lstm")
    said = metaopt(f"{paper} budget=large evaluation.tasks=2 hydra/launcher=basic", status=1)
    assert "It needs broken" in said.err
    assert "Did not finish: broken, after_broken." in said.err
    assert contents(OUT / "lstm") == before
    lstm, wider, scores = cells()["LSTM"], cells()["Wider"], result(OUT / "wider")["scores"]
    assert (lstm["budget"], lstm["updates"], wider["budget"]) == ("small", "6", "large evaluation.tasks=2")
    assert wider["from"].startswith("lstm: small, seed 0, 6 updates")
    assert float(wider["ratio"]) == scores["coordinatewise_lstm"]["final_loss"] / scores["sgd"]["final_loss"]
    assert wider["outcome"] == "short"
    assert "<b>" not in (OUT / "report.html").read_text()

    shutil.move(OUT, "copied")
    record = Path("copied/lstm/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"id": "another"}))
    metaopt("reproduce --config-dir mine paper=tiny run_dir=copied rows=[]")
    assert "a lstm that is no longer here" in Path("copied/report.md").read_text()


def test_a_row_goes_on_after_its_folder_has_moved(paper, metaopt, result):
    Path("data").mkdir()
    metaopt(f"{paper} rows=[lstm] data_dir=data")
    Path("data").rmdir()
    with patch.object(commands, "compare", side_effect=KeyboardInterrupt):
        metaopt(f"{paper} rows=[wider] evaluation.tasks=2 evaluation.steps=3", status=130)
    record = json.loads((OUT / "wider/run.json").read_text())
    assert record["config"]["data_dir"] is None
    (OUT / "wider/run.json").write_text(json.dumps(record | {"devices": ["A card"]}))
    moved = Path(shutil.move(OUT, "é 'moved'"))
    assert "To run it anew, delete its folder" in metaopt(f"{paper} rows=[wider]", f"run_dir={moved}", status=1).err
    said = metaopt(f"{paper} rows=[wider] evaluation.steps=3 evaluation.tasks=2", f"run_dir={moved}")
    assert result(moved / "wider")["provenance"]["device"].startswith("A card, then cpu")
    assert "seed: 0; data: quadratics" in " ".join(said.out.split())
    assert "| broken | not run |" in (moved / "report.md").read_text()


def test_a_row_waits_for_the_process_that_runs_its_source(paper, metaopt, trained):
    OUT.mkdir()
    other = FileLock(OUT / ".lstm.lock")
    other.acquire()

    def finish(message):
        if message.startswith("Waiting"):
            shutil.copytree(trained, OUT / "lstm")
            other.release()

    with patch.object(rows, "console", SimpleNamespace(print=finish)):
        metaopt(f"{paper} rows=[wider]")
    assert cells()["Wider"]["outcome"] == "short"
    assert (OUT / "lstm/run.json").read_bytes() == (trained / "run.json").read_bytes()


@pytest.mark.parametrize(
    ("typed", "change", "words"),
    [
        ("paper=ravi2018", None, "Did you mean 'ravi2017'?"),
        ("budget=huge", None, "Choose from: small, large"),
        ("rows=[lsmt]", None, "Did you mean 'lstm'?"),
        ("rows=[]", None, "There is no folder out"),
        ("seed=0,1", None, "seed cannot be swept"),
        ("trainer.minute=1", None, "Did you mean 'trainer.minutes'?"),
        ("", ("@broken", "@wider"), "after_broken needs @wider, which is not a run above it"),
        ("", ("run: wider", "run: other"), "shows other, which is not a run"),
        ("", ("  wider:", "  ../wider:"), "runs.../wider"),
        ("", ("figure: loss", "figure: !!python/name:print"), "could not determine a constructor"),
    ],
)
def test_a_mistake_is_refused_before_any_row(typed, change, words, paper, metaopt):
    path = Path("mine/paper/tiny.yaml")
    path.write_text(path.read_text().replace(*change or ("", "")))
    assert words in metaopt(f"{paper} {typed}", status=2).err
    assert not OUT.exists()


@pytest.mark.parametrize("name", options("paper"))
def test_a_shipped_paper_times_every_run_and_its_overrides_parse(name):
    paper = Paper(**yaml.safe_load((files("metaopt_configs") / f"paper/{name}.yaml").read_text()))
    for run in paper.runs:
        assert list(paper.runs[run].minutes) == ["quick", "cpu", "paper"]
    overrides = {x for run in paper.runs for budget in paper.budgets for x in paper.overrides(run, budget)}
    assert not any(x.is_sweep_override() for x in CommandLine.parse("train", list(overrides)).parsed())


def test_a_suite_takes_only_the_method_from_a_checkpoint(trained, metaopt, result):
    problems = {"wide": ["task=quadratics"], "valley": ["task=ravine"]}
    Path("suite.yaml").write_text(yaml.safe_dump({"steps": 4, "problems": problems}))
    small = "evaluation.tasks=2 evaluation.tuning_tasks=1 logger=none device=cpu"
    metaopt(f"compare suite=suite.yaml checkpoint={trained} optimizers=[adam] {small} rows=[wide] run_dir=out")
    assert yaml.safe_load((OUT / "wide/config.yaml").read_text())["task"]["dimension"] == 10
    lines = [row for row in csv.DictReader((OUT / "report.csv").read_text().splitlines()) if row["problem"]]
    assert [(row["optimizer"], row["steps"]) for row in lines] == [
        ("", ""),
        ("coordinatewise_lstm", "4"),
        ("adam", "4"),
    ]
    assert float(lines[2]["lr"]) == result(OUT / "wide")["scores"]["adam"]["lr"]
    assert "data:image/png" in (OUT / "report.html").read_text()


def test_a_suite_reports_beside_earlier_baselines_of_the_same_problems(metaopt):
    Path("suite.yaml").write_text(yaml.safe_dump({"steps": 4, "problems": {"valley": ["task=ravine"]}}))
    compare = "compare suite=suite.yaml evaluation.tasks=2 evaluation.tuning_tasks=1 logger=none device=cpu"

    def totals(folder):
        rows = csv.DictReader(Path(folder, "report.csv").read_text().splitlines())
        return {row["optimizer"]: (row["final loss"], row["outcome"]) for row in rows if row["problem"]}

    metaopt(f"{compare} optimizers=[sgd,adam] run_dir=together")
    metaopt(f"{compare} optimizers=[adam] run_dir=first")
    metaopt(f"{compare} optimizers=[sgd] beside=first run_dir=second")
    assert totals("second") == totals("together")
    assert "another task" in metaopt(f"{compare} optimizers=[sgd] beside=first seed=1 run_dir=third", status=2).err


def test_a_probe_finds_the_updates_of_sgd_and_momentum(quadratics, metaopt, result):
    metaopt(f"probe {quadratics} optimizers=[sgd,{{name:momentum,lr:0.5,label:heavy}}] run_dir=out", pictures=True)
    rate, responses = result(OUT)["scores"]["sgd"]["lr"], json.loads((OUT / "details.json").read_text())["responses"]
    for response in responses:
        gradient, heavy = response["gradient"], response["updates"]["heavy"]
        assert response["updates"]["sgd"] == pytest.approx([-rate * x for x in gradient], abs=1e-5)
        offset = heavy[len(heavy) // 2]  # What momentum carries over from earlier steps.
        assert heavy == pytest.approx([offset - 0.5 * x for x in gradient], abs=1e-4)
        assert (abs(offset) < 1e-6) == (response["step"] == 1)
    assert {response["step"] for response in responses} == {1, 4}
    assert (OUT / "updates.png").exists()
