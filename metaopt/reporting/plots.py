"""The pictures of a run."""

import io
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from metaopt.files import atomic
from metaopt.reporting.axes import THEME, ceiling_over, count_along, fit, numbers, panels, plain_ticks, style
from metaopt.reporting.cells import text
from metaopt.reporting.paths import animate, paths_figure
from metaopt.reporting.pictures import pictures_figure
from metaopt.reporting.runs import Curve, Method, Number, Response, read_details, read_metrics

Methods = dict[str, Method]


def draw(folder: Path) -> list[Path]:
    """Writes the pictures that apply to the run in `folder`."""
    pictures = {folder / name: content for name, content in render(folder).items()}
    for path, content in pictures.items():
        _write(path, content)
    return list(pictures)


def rehearse() -> None:
    """Loads the fonts and encoders that a first picture would wait for."""
    with rc_context(THEME):
        _png(curves_figure({}, [{"update": 1, "validation": 1.0}]))


def draw_suite(path: Path, problems: dict[str, dict[str, np.ndarray]], reference: str) -> None:
    """A panel for each problem, with a curve for each optimizer and the level at which the reference ends."""
    legend = _legend({label: None for curves in problems.values() for label in curves})
    columns = min(len(problems), 3)
    with rc_context(THEME):
        figure, grid = panels(columns, legend, rows=-(-len(problems) // columns), size=(4.2, 3.2))
        for axes, (name, curves) in zip(grid, problems.items(), strict=False):
            lines = {label: numbers(list(curve)) for label, curve in curves.items()}
            fit(axes, list(lines.values()), ceiling_over(list(lines.values())))
            for label, line in lines.items():
                axes.plot(line, **style(legend[label]))
            if reference in lines and np.isfinite(level := lines[reference][-1]):
                axes.axhline(level, color="0.4", linewidth=0.8, linestyle=":")
            axes.set(title=text(name), ylabel="loss")
            count_along(axes, "step")
        for empty in grid[len(problems) :]:
            empty.set_axis_off()
        _write(path, _png(figure))


def render(folder: Path) -> dict[str, bytes]:
    """The pictures by file name."""
    details = read_details(folder)
    methods, surface = details["methods"], details.get("surface")
    with rc_context(THEME):
        figures = {
            "curves.png": curves_figure(methods, read_metrics(folder)),
            "rates.png": rates_figure(methods),
            "gates.png": gates_figure(methods),
            "updates.png": updates_figure(details.get("responses", [])),
            "pictures.png": pictures_figure(details.get("pictures", {})),
            "paths.png": paths_figure(methods, surface) if surface else None,
        }
        pictures = {name: _png(figure) for name, figure in figures.items() if figure}
        if paths := figures["paths.png"]:
            pictures["paths.gif"] = animate(paths)
    return pictures


def curves_figure(methods: Methods, metrics: list[dict[str, Number]]) -> Figure:
    """Each method against the step, beside the course of meta-training."""
    name = "accuracy" if _curves(methods, "accuracy") else "loss"
    curves, legend = _curves(methods, name), _legend(methods)
    logged = {key: _logged(metrics, key) for key in ("meta_loss", "validation", "grad_norm")}
    trained, has_norm = logged["meta_loss"].size + logged["validation"].size > 0, logged["grad_norm"].size > 0
    figure, grid = panels(max(1, bool(curves) + trained + has_norm), {label: legend[label] for label in curves})
    free = iter(grid)
    if curves:
        _evaluation(next(free), name, {legend[label]: curve for label, curve in curves.items()})
    if trained:
        _training(next(free), logged["meta_loss"], logged["validation"])
    if has_norm:
        _gradient_norm(next(free), *logged["grad_norm"])
    for empty in free:
        empty.set_axis_off()
        empty.text(0.5, 0.5, "This run recorded no curves.", ha="center")
    return figure


def rates_figure(methods: Methods) -> Figure | None:
    """What each rate scored in tuning, the best one marked."""
    tunings = {label: tuning for label, method in methods.items() if (tuning := method.get("tuning"))}
    if not tunings:
        return None
    legend = _legend(methods)
    figure, (axes,) = panels(1, {label: legend[label] for label in tunings}, size=(6.4, 4.2))
    metric = next(iter(tunings.values()))["metric"]
    scores = [numbers(tuning["value"]) for tuning in tunings.values()]
    losses = [numbers(curve["mean"]) for curve in _curves(methods, "loss").values()]
    fit(axes, scores, 1 if metric == "error" else ceiling_over(losses or scores))
    for (label, tuning), values in zip(tunings.items(), scores, strict=True):
        order = np.argsort(numbers(tuning["lr"]))
        rates, values, look = numbers(tuning["lr"])[order], values[order], style(legend[label])
        axes.plot(rates, values, marker=".", **look)
        if np.isfinite(values).any():
            axes.plot(rates[np.nanargmin(values)], np.nanmin(values), marker="*", markersize=12, **look)
    axes.set(title="Tuning (★ best)", xlabel="learning rate", ylabel=text(metric).replace("_", " "))
    if tried := [rate for tuning in tunings.values() for rate in tuning["lr"] if rate]:
        axes.set(xlim=(min(tried) / 1.5, max(tried) * 1.5), xscale="log")
        plain_ticks(axes.xaxis, min(tried), max(tried))
    return figure


def gates_figure(methods: Methods) -> Figure | None:
    """A row for each method with gates, and a line for each layer."""
    gates: dict[tuple[str, str], dict[str, Curve]] = {}
    for label, method in methods.items():
        for name, curve in (method.get("curves") or {}).items():
            gate, _, layer = name.partition("/")
            if curve and gate in ("input_gate", "forget_gate"):
                gates.setdefault((label, gate), {})[layer] = curve
    if not gates:
        return None
    layers = _legend({layer: None for curves in gates.values() for layer in curves})
    columns = len({gate for _, gate in gates})
    figure, grid = panels(columns, layers, rows=-(-len(gates) // columns))
    for axes, ((label, gate), curves) in zip(grid, gates.items(), strict=False):
        fit(axes, [numbers(curve["mean"]) for curve in curves.values()])
        for layer, curve in curves.items():
            _band(axes, curve, layers[layer], first_step=1)
        axes.set_title(f"{text(label)}: {gate.replace('_', ' ')}")
        count_along(axes, "step")
    for empty in grid[len(gates) :]:
        empty.set_axis_off()
    return figure


def updates_figure(responses: list[Response]) -> Figure | None:
    """A row for each probed weight, and a column for each step."""
    if not responses:
        return None
    legend, columns = _legend(responses[0]["updates"]), len({response["step"] for response in responses})
    figure, grid = panels(columns, legend, rows=-(-len(responses) // columns), size=(4.0, 3.2))
    for axes, response in zip(grid, responses, strict=False):
        for index, updates in enumerate(response["updates"].values()):
            axes.plot(numbers(response["gradient"]), numbers(updates), **style(index))
        axes.set(title=f"weight {response['weight']}, step {response['step']}", xlabel="gradient")
        axes.locator_params("x", nbins=4)
    for axes in grid[::columns]:
        axes.set_ylabel("update")
    return figure


def _evaluation(axes: Axes, name: str, curves: dict[int, Curve]) -> None:
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        means = [numbers(curve["mean"]) for curve in curves.values()]
        fit(axes, means, ceiling_over(means))
    for index, curve in curves.items():
        if len(curve["mean"]) == 1 and curve["mean"][0] is not None:  # A method that takes no steps is a level.
            axes.axhline(curve["mean"][0], **style(index))
        _band(axes, curve, index)
    axes.set(title="Evaluation, with 95% bands", ylabel=name)
    count_along(axes, "inner step" if name == "accuracy" else "step")


def _training(axes: Axes, loss: np.ndarray, validation: np.ndarray) -> None:
    fit(axes, [loss[1], validation[1]], max(ceiling_over([points[1]]) for points in (loss, validation) if points.size))
    if loss.size:
        axes.plot(*loss, color="0.65", linewidth=1, marker="." if loss.shape[1] == 1 else "", label="meta-loss")
    if validation.size:
        axes.plot(*validation, color="black", marker=".", linewidth=1.2, label="validation")
    axes.legend(loc="upper right")
    axes.set_title("Meta-training")
    count_along(axes, "meta-update")


def _gradient_norm(axes: Axes, updates: np.ndarray, norms: np.ndarray) -> None:
    fit(axes, [norms], 1e4 * np.median(norms) or np.inf)
    axes.plot(updates, norms, color="0.3", linewidth=1, marker="." if norms.size == 1 else "")
    axes.set_title("Meta-gradient norm")
    count_along(axes, "meta-update")


def _band(axes: Axes, curve: Curve, index: int, first_step: int = 0) -> None:
    mean, look = numbers(curve["mean"]), style(index)
    steps, spread = first_step + np.arange(len(mean)), numbers(curve.get("ci95") or [])
    axes.plot(steps, mean, marker="." if len(mean) <= 20 else "", **look)
    if len(spread) == len(mean):
        axes.fill_between(steps, mean - spread, mean + spread, color=look["color"], alpha=0.15, linewidth=0)


def _curves(methods: Methods, name: str) -> dict[str, Curve]:
    return {label: curve for label, method in methods.items() if (curve := (method.get("curves") or {}).get(name))}


def _legend(labelled: dict) -> dict[str, int]:
    """A label keeps its style in every picture."""
    return {label: index for index, label in enumerate(labelled)}


def _logged(metrics: list[dict[str, Number]], key: str) -> np.ndarray:
    """The updates at which `key` was logged, over its values."""
    points = numbers([(row.get("update"), row.get(key)) for row in metrics]).reshape(-1, 2)
    return points[np.isfinite(points).all(axis=1)].T


def _write(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi="figure")
    return content.getvalue()
