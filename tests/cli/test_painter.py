import shutil
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from metaopt.cli import painter
from metaopt.errors import UserError
from metaopt.reporting import plots


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "a run, né", ignore=shutil.ignore_patterns("*.png")))


def helpers():
    return [x for x in psutil.Process().children() if x.status() != "zombie" and painter.__name__ in x.cmdline()]


def test_the_helper_draws_what_this_process_would(run):
    with painter.helper(), patch.object(plots, "draw", side_effect=AssertionError):
        pictures = painter.draw(run)
    assert {path: path.read_bytes() for path in pictures} == {run / name: x for name, x in plots.render(run).items()}


def test_pictures_are_drawn_though_the_helper_was_killed(run):
    with painter.helper():
        (helper,) = helpers()
        helper.kill()
        assert painter.draw(run) == [*run.glob("*.png")] != []


def test_an_error_in_drawing_keeps_its_message(run):
    (run / "details.json").write_text("{")
    with painter.helper(), pytest.raises(UserError, match=r"details\.json"):
        painter.draw(run)


def test_an_unused_helper_does_not_stay():
    with painter.helper():
        assert helpers()
    assert not helpers()
