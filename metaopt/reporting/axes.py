"""The look that all pictures share, and axes that survive diverging curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from metaopt.reporting.cells import text

THEME: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "figure.dpi": 110,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.01,  # A fixed place spares measuring every tick.
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
DASHES = ("-", "--", ":", "-.")
FAR = 1e30  # Beyond any axis, and safe to compute with.
DECADES = 12
LONGEST_LABEL = 48


def style(index: int) -> dict[str, Any]:
    """Forty distinct lines: ten colours in four dashes."""
    return {"color": colormaps["tab10"](index % 10), "linestyle": DASHES[index // 10 % 4], "linewidth": 1.5}


def numbers(values: Sequence[Any]) -> np.ndarray:
    """Floats, with NaN where a value is missing."""
    array = np.array(values, dtype=float)
    return np.where(np.isfinite(array), array.clip(-FAR, FAR), np.nan)


def panels(
    columns: int, legend: dict[str, int], rows: int = 1, size: tuple[float, float] = (4.8, 3.7)
) -> tuple[Figure, list[Axes]]:
    """A grid of axes over a legend of labels and their styles. Margins are fixed: a layout engine draws twice."""
    labels = [_shorten(text(label)) for label in legend]
    width = max(columns * size[0], 6.4)
    across = max(1, int((width - 0.8) / (0.75 + 0.075 * max(map(len, labels), default=0))))
    below = 0.1 + 0.2 * -(-len(labels) // across)
    height = rows * size[1] + below
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.85 / width, "right": 1 - 0.2 / width, "top": 1 - 0.35 / height}
    margins |= {"bottom": (below + 0.5) / height, "wspace": 0.24, "hspace": 0.32}
    grid = figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins)
    if legend:
        handles = [Line2D([], [], **style(index)) for index in legend.values()]
        figure.legend(handles, labels, loc="lower left", bbox_to_anchor=(0.7 / width, 0), ncols=across, handlelength=3)
    return figure, list(grid.flat)


def fit(axes: Axes, curves: Sequence[np.ndarray], ceiling: float = np.inf) -> None:
    """Shows the values up to `ceiling`, on a log scale if they are positive and span a decade."""
    values = np.concatenate([[], *curves])
    values = values[values <= ceiling]
    if not values.size:
        return
    low, high = values.min(), values.max()
    if low >= 0 and high > 10 * values[values > 0].min(initial=np.inf):
        low = max(values[values > 0].min(), high / 10**DECADES)
        margin = (high / low) ** 0.05
        axes.set(yscale="log", ylim=(low / margin, high * margin))
        plain_ticks(axes.yaxis, low, high)
    elif low < -100 * max(abs(high), 1):  # A loss with no minimum, as on a saddle.
        axes.set(yscale="symlog", ylim=(2 * low, high + abs(high) + 1))
        axes.yaxis.set_major_formatter("{x:.4g}")
        axes.locator_params("y", numticks=8)
    else:
        margin = 0.05 * (high - low or abs(high) or 1)
        axes.set_ylim(low - margin, high + margin)


def ceiling_over(curves: Sequence[np.ndarray]) -> float:
    """A curve that climbs well above where the curves start has diverged, and may leave the picture."""
    starts = [curve[np.isfinite(curve)][0] for curve in curves if np.isfinite(curve).any()]
    start = np.percentile(starts, 50, method="lower") if starts else np.inf
    return float(start + 2 * (abs(start) or 1))


def plain_ticks(axis: Axis, low: float, high: float) -> None:
    """Ticks a log axis without mathtext, which is slow."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=9))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def count_along(axes: Axes, label: str) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _shorten(label: str) -> str:
    half = LONGEST_LABEL // 2
    return label if len(label) <= LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
