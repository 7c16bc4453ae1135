"""Makes a run's folder from results that were computed in Python."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from metaopt.errors import UserError
from metaopt.files import JSON_FORMAT, write_text, writing
from metaopt.reporting.plots import draw
from metaopt.reporting.tables import print_scores

if TYPE_CHECKING:
    from metaopt.training.comparison import Comparison


def save_run(folder: str | Path, comparison: "Comparison", **settings: Any) -> list[Path]:
    """Prints the scores, and writes them for `metaopt report`, with `settings` as the config. Returns the pictures.

    In the folder that `Trainer.fit` was given, the pictures show meta-training too.
    """
    folder = Path(folder).expanduser()
    if (folder / "run.json").exists():
        raise UserError(f"{folder} holds a command's run, whose results would be lost. Choose another folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    result = {"format": JSON_FORMAT, "status": "finished", "scores": comparison.scores}
    write_text(folder / "config.yaml", yaml.safe_dump(json.loads(json.dumps({"task": None} | settings, default=repr))))
    write_text(folder / "details.json", json.dumps(comparison.details) + "\n")
    write_text(folder / "result.json", json.dumps(result, indent=2) + "\n")
    if comparison.scores:
        print_scores(comparison.scores)
    return draw(folder)
