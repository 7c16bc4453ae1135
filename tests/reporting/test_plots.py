import numpy as np
import pytest
from PIL import Image

from metaopt.reporting.plots import curves_figure, draw, gates_figure, rates_figure

METRICS = [
    {"pretraining/update": 1, "pretraining/meta_loss": 4.0},
    {"update": 0, "validation": 2.0},
    {"update": 1, "meta_loss": 1.0, "grad_norm": 0.1},
    {"update": 2, "meta_loss": None, "grad_norm": None},
    {"update": 3, "meta_loss": 0.5, "grad_norm": 0.2, "validation": 0.7},
]
pytestmark = pytest.mark.filterwarnings("error")


def test_a_bare_folder_gets_its_one_picture(tmp_path):
    assert draw(tmp_path) == [tmp_path / "curves.png"] == list(tmp_path.iterdir())


def test_every_picture_with_awkward_labels_and_gaps(make_run, falling):
    grid = np.linspace(-1, 1, 20)
    surface = {"x": grid.tolist(), "y": grid[:15].tolist(), "loss": (grid**2 + grid[:15, None] ** 2).tolist()}
    gaps = {"mean": [None, 1e308, 0.0], "ci95": [None, 1e308, None]}
    good = {
        "curves": {"loss": falling(0.1), "input_gate/$_{$": falling(0.1, 3), "forget_gate/$_{$": gaps},
        "tuning": {"metric": "final_loss", "lr": [0.1, 1.0], "value": [0.2, None]},
        "path": [[0.99**step, 0.0] for step in range(200)],
    }
    lost = {"curves": {"loss": gaps}, "tuning": {"metric": "final_loss", "lr": [1.0], "value": [None]}}
    methods = {"$\\nonsense{$": good, "_lost": lost | {"path": [[1, 0], [1e300, 1], [None, None], None]}}
    files = draw(make_run(details={"methods": methods, "surface": surface}, metrics=METRICS))
    assert [file.name for file in files] == ["curves.png", "rates.png", "gates.png", "paths.png", "paths.gif"]
    with Image.open(files[-1]) as animation:
        assert 20 < animation.n_frames <= 40


def test_curves_show_the_recorded_numbers(falling):
    evaluation, training, norm = curves_figure({"a": {"curves": {"loss": falling(0.1)}}}, METRICS).axes
    assert evaluation.lines[0].get_xydata().tolist() == [list(point) for point in enumerate(falling(0.1)["mean"])]
    assert [line.get_xydata().tolist() for line in training.lines] == [[[1, 1], [3, 0.5]], [[0, 2], [3, 0.7]]]
    assert norm.lines[0].get_xydata().tolist() == [[1, 0.1], [3, 0.2]]


def test_few_shot_runs_show_accuracy_and_gates_from_step_one(falling):
    curves = {"loss": falling(1, 2), "accuracy": {"mean": [0.2, 0.5, 0.6]}, "input_gate/head": falling(1, 1)}
    methods = {"meta_lstm": {"curves": curves}}
    assert curves_figure(methods, []).axes[0].lines[0].get_ydata().tolist() == [0.2, 0.5, 0.6]
    assert gates_figure(methods).axes[0].lines[0].get_xdata().tolist() == [1, 2]


def test_a_diverging_method_leaves_the_axes_to_the_others(falling):
    tuning = {"metric": "final_loss", "lr": [0.01, 0.1, 1.0], "value": [1.0, 0.06, 1e25]}
    methods = {
        "good": {"curves": {"loss": falling(0.1)}, "tuning": tuning},
        "wild": {"curves": {"loss": falling(-2)}},
    }
    for figure in (curves_figure(methods, []), rates_figure(methods)):
        low, high = figure.axes[0].get_ylim()
        assert 0.02 < low < 0.06
        assert 1 < high < 10


def test_sixteen_labels_differ_and_fit(falling):
    methods = {f"_{'method' * index}": {"curves": {"loss": falling(0.01 * index)}} for index in range(16)}
    figure = curves_figure(methods, [])
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 16
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert len(legend.texts) == 16
    assert legend.get_window_extent().x1 < figure.bbox.x1
    assert legend.get_window_extent().y1 < figure.axes[0].bbox.y0


def test_a_loss_with_no_minimum_stays_readable():
    (axes,) = curves_figure({"a": {"curves": {"loss": {"mean": [1 - 1.5**step for step in range(100)]}}}}, []).axes
    assert axes.get_yscale() == "symlog"
    assert axes.get_ylim()[0] < -(1.5**99)
    assert len(axes.get_yticks()) < 15
