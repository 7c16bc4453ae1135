import csv
import io
import random

import pytest

from metaopt.reporting.cells import Estimate, Table
from metaopt.reporting.formats import to_csv, to_html, to_latex, to_markdown
from metaopt.reporting.tables import print_scores, scores_table


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize(
    ("estimate", "written"),
    [
        (Estimate(0.25, 0.0123), "0.2500 ± 0.012"),
        (Estimate(12345.6, 120.4), "12346 ± 120"),
        (Estimate(1.5e-9, 0.0), "1.500e-09 ± 0"),
        (Estimate(0.592, 0.007, share=True), "59.20 ± 0.70%"),
        (Estimate(0.02, signed=True), "+0.02000"),
        (Estimate(None), "diverged"),
        (Estimate(float("nan"), 0.1), "diverged"),
    ],
)
def test_how_figures_read(estimate, written):
    assert str(estimate) == written


@pytest.mark.parametrize("seed", range(10))
def test_every_figure_is_whole_within_80_columns(seed, loss_score, capsys):
    rng = random.Random(seed)
    keys = ["final_loss", "ci95", "mean_loss", "mean_loss_ci95", "gap", "gap_ci95", "lr", "mean_loss_lr", "switch_rate"]
    scores = {
        letter * rng.randint(1, 90): loss_score(
            **{key: 10 ** rng.uniform(-20, 20) for key in keys}, held_out_accuracy=rng.random(), tuned={"beta1": 0.9}
        )
        for letter in "abcd"
    }
    print_scores(scores)
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    assert all(cell in printed for row in scores_table(scores).grid()[1:] for cell in row[1:])


def test_few_shot_scores_state_their_protocol_and_only_their_columns(capsys):
    score = {"accuracy": 0.592, "ci95": 0.007, "episodes": 600, "steps": 5, "split": "test", "diverged": 0}
    print_scores({"meta_lstm": score | {"transductive": False, "published": 0.606}})
    printed = capsys.readouterr().out
    assert printed.splitlines()[0].split() == ["method", "accuracy", "published"]
    assert "split: test; episodes: 600; steps: 5; transductive: no; diverged: 0" in printed


def test_settings_that_differ_become_columns(loss_score):
    swats = loss_score(None, diverged=3, switched=0.5, switch_step=41, switch_rate=0.12)
    table = scores_table({"adam": loss_score(), "swats": swats})
    header, _, row = table.grid()
    expected = {"final loss": "diverged", "diverged": "3", "switch step": "41", "switch rate": "0.12"}
    assert expected.items() <= dict(zip(header, row, strict=True)).items()
    assert table.facts == {"split": "test", "problems": 64, "steps": 100}


def test_labels_are_not_markup_or_escape_codes(loss_score, capsys):
    print_scores({"[/red]:smile:\x1b[2J": loss_score(), "b": loss_score(gap=0.1)})
    printed = capsys.readouterr().out
    assert printed.count("[/red]:smile: [2J") == 2


def test_no_scores_print_nothing(capsys):
    print_scores({})
    assert capsys.readouterr().out == ""


def test_text_stays_text_in_documents():
    table = Table([{"name": "<b>a|b_c&\\x%\n"}], "t")
    assert r"| \<b\>a\|b\_c\&\\x%  |" in to_markdown(table)
    assert r"\textless{}b\textgreater{}a\textbar{}b\_c\&\textbackslash{}x\%" in to_latex(table)
    assert "<td>&lt;b&gt;a|b_c&amp;\\x% </td>" in to_html(table)


@pytest.mark.parametrize("label", ["=1+1", "+1+1", "-1+1", "@A1", " =1+1"])
def test_csv_disarms_formulas_and_keeps_numbers(label, loss_score):
    table = scores_table({label: loss_score(-0.123456789)}, title=label)
    (row,) = csv.DictReader(io.StringIO(to_csv([table])))
    assert row["method"] == row["source"] == f"'{label}"
    assert (row["final loss"], row["final loss ci95"], row["split"]) == ("-0.123456789", "0.012", "test")
