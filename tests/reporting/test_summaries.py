import csv
from unittest.mock import patch

import pytest

from metaopt.reporting.papers import PaperTable, paper_table
from metaopt.reporting.runs import read_run
from metaopt.reporting.suites import write_suite


@pytest.mark.parametrize(("accuracy", "outcome"), [(0.5988, "short"), (0.5989, "met"), (0.7, "met")])
def test_an_accuracy_is_short_only_below_the_published_interval(accuracy, outcome, make_run):
    run = read_run(make_run(scores={"ours": {"accuracy": accuracy, "ci95": 0.1}}))
    table = PaperTable(title="", figure="accuracy", rows={"a": {"run": "a", "published": 0.606, "ci95": 0.0071}})
    assert paper_table(table, {"a": run}).rows[0]["outcome"] == outcome


@pytest.mark.parametrize(
    ("loss", "published", "ratio", "outcome"),
    [(0.2, 0.76, 0.8, "short"), (0.2, None, 0.8, "met"), (0.3, None, 1.2, "short"), (None, 0.76, None, "diverged")],
)
def test_a_ratio_is_to_the_best_baseline(loss, published, ratio, outcome, make_run, loss_score):
    rivals = {"sgd": loss_score(None, lr=1.0), "adam": loss_score(0.25, lr=0.1), "other": loss_score(0.01)}
    run = read_run(make_run(scores={"ours": loss_score(loss)} | rivals))
    table = PaperTable(title="", figure="ratio", rows={"a": {"run": "a", "published": published}})
    (row,) = paper_table(table, {"a": run}).rows
    assert (row["ratio"].value, row["best baseline"], row["outcome"]) == (pytest.approx(ratio), "adam", outcome)


def test_a_suite_counts_steps_and_time_to_the_references_level(make_run, loss_score, tmp_path):
    """On the line 1000 − slope·step, a trailing mean of 100 lags by 49.5 steps. Adam's ends at 1000 − 350.5."""
    for name, slope in ("a", 2), ("b", 4), ("c", 0.5):
        lines = {"adam": [1000 - n for n in range(401)], "ours": [1000 - slope * n for n in range(401)]}
        lines["wild"] = [0.0] * 200 + [None] * 201
        scores = {
            label: loss_score(line[-1], seconds=8.0 if label == "adam" else 12.0) for label, line in lines.items()
        }
        methods = {label: {"curves": {"loss": {"mean": line}}} for label, line in lines.items()}
        make_run(name, scores=scores, details={"methods": methods})
    with patch("metaopt.reporting.plots.draw_suite"):
        write_suite(tmp_path, "suite", ["a", "b", "c", "d"], "adam", beside=[])
    sheet = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    rows = {(row["problem"], row["optimizer"]): row for row in sheet}
    assert [rows[name, "ours"]["steps to reach"] for name in "abc"] == ["225", "138", "never"]
    assert float(rows["a", "ours"]["seconds to reach"]) == pytest.approx(12 * 225 / 400)
    assert rows["d", ""]["outcome"] == "not run"
    ours, wild = rows["", "ours"], rows["", "wild"]
    assert float(ours["median share of time"]) == pytest.approx(1.5 * 225 / 400)
    assert (ours["median share of steps"], ours["wins"], ours["losses"]) == ("0.5625", "2", "1")
    assert (wild["median share of steps"], wild["losses"], wild["diverged"]) == ("never", "3", "3")
