"""The table of a run's scores."""

from collections.abc import Mapping
from typing import Any

from metaopt.reporting.cells import Estimate, Row, Table, text
from metaopt.reporting.formats import print_table

SETTINGS = ("split", "problems", "episodes", "steps", "transductive", "diverged")


def print_scores(scores: Mapping[str, Mapping[str, Any]]) -> None:
    print_table(scores_table(scores))


def scores_table(scores: Mapping[str, Mapping[str, Any]], title: str = "") -> Table:
    """A row for each method. A setting that all rows share is stated once."""
    rows = [_row(label, score) for label, score in scores.items()]
    shared = [name for name in SETTINGS if len({text(row[name]) for row in rows}) == 1]
    facts = {name: rows[0][name] for name in shared if rows[0][name] is not None}
    notes = ["± gives the 95% interval."] if rows else []
    if any(row["gap"] for row in rows):
        first = next(iter(scores))
        notes.append(f"gap: {main_figure(scores[first])[0]} minus that of {first}, paired.")
    return Table([{name: row[name] for name in row if name not in shared} for row in rows], title, facts, notes)


def main_figure(score: Mapping[str, Any]) -> tuple[str, Estimate]:
    """The name and value of the figure that a score is judged by."""
    if "accuracy" in score:
        return "accuracy", Estimate(score["accuracy"], score.get("ci95"), share=True)
    return "final loss", Estimate(score.get("final_loss"), score.get("ci95"))


def _row(label: str, score: Mapping[str, Any]) -> Row:
    def share(key: str) -> Estimate | None:
        return None if score.get(key) is None else Estimate(score[key], share=True)

    name, figure = main_figure(score)
    gap = Estimate(score.get("gap"), score.get("gap_ci95"), figure.share, signed=True)
    return {
        "method": label,
        name: figure,
        "published": share("published"),
        "mean loss": Estimate(score["mean_loss"], score.get("mean_loss_ci95")) if "mean_loss" in score else None,
        "gap": None if gap.value is None else gap,
        "diverged": score.get("diverged"),
        "held-out accuracy": share("held_out_accuracy"),
        "lr": score.get("lr"),
        "mean-loss lr": score.get("mean_loss_lr"),
        "tuned": " ".join(f"{key}={text(value)}" for key, value in (score.get("tuned") or {}).items()) or None,
        "switched": share("switched"),
        "switch step": score.get("switch_step"),
        "switch rate": score.get("switch_rate"),
    } | {key: score.get(key) for key in SETTINGS}
