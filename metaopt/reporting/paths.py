"""Optimizers' paths over a two-dimensional surface, still and animated."""

import io

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from metaopt.reporting.axes import numbers, panels, style
from metaopt.reporting.runs import Method, Surface

FRAMES = 40
FRAME_MS, LAST_FRAME_MS = 100, 1000
CONTOURS = 18


def paths_figure(methods: dict[str, Method], surface: Surface) -> Figure | None:
    """Each path is one line, with a dot at its end. The surface sets the axes, so a diverging path just leaves."""
    legend = {label: index for index, (label, method) in enumerate(methods.items()) if method.get("path")}
    if not legend:
        return None
    figure, (axes,) = panels(1, legend, size=(6.4, 5.4))
    x, y, loss = surface["x"], surface["y"], numbers(surface["loss"])
    # Quantiles show a flat valley and its steep walls alike; squaring spends more of them on the valley.
    levels = np.unique(np.nanquantile(loss, np.linspace(0, 1, CONTOURS) ** 2))
    if len(levels) > 1:
        greys = [str(shade) for shade in np.linspace(1, 0.8, len(levels) - 1)]
        axes.contourf(x, y, loss, levels, colors=greys)
        axes.contour(x, y, loss, levels, colors="0.65", linewidths=0.5, linestyles="solid")
    axes.set(xlim=(min(x), max(x)), ylim=(min(y), max(y)), xlabel="x", ylabel="y", title="Paths from × to ●")
    axes.grid(False)
    for label, index in legend.items():
        path = numbers([point or (None, None) for point in methods[label]["path"] or []])
        axes.plot(*path.T, marker="o", markevery=[-1], markeredgecolor="white", markersize=7, **style(index))
        axes.scatter(*path[0], marker="x", color="black", zorder=3)
    return figure


def animate(figure: Figure) -> bytes:
    """A GIF in which the paths grow. The contours are drawn once, and all frames share one palette."""
    canvas, axes = FigureCanvasAgg(figure), figure.axes[0]
    paths = {line: np.asarray(line.get_xydata()) for line in axes.lines}
    counter = axes.text(1, 1.015, "", transform=axes.transAxes, ha="right", animated=True)
    for line in paths:
        line.set_animated(True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)

    def frame(step: int) -> Image.Image:
        canvas.restore_region(background)
        for line, path in paths.items():
            line.set_data(*path[: step + 1].T)
            axes.draw_artist(line)
        counter.set_text(f"step {step}")
        axes.draw_artist(counter)
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    last = max(map(len, paths.values())) - 1
    steps = np.unique(np.round(last * np.linspace(0, 1, FRAMES) ** 2).astype(int))  # Most happens early.
    palette = _palette()
    first, *rest = (frame(step).quantize(palette=palette, dither=Image.Dither.NONE) for step in steps)
    content = io.BytesIO()
    durations = [FRAME_MS] * len(rest) + [LAST_FRAME_MS]
    first.save(content, "GIF", save_all=True, append_images=rest, duration=durations, loop=0, optimize=False)
    return content.getvalue()


def _palette() -> Image.Image:
    """Greys, and the lines' colours with their soft edges. A palette fitted to a frame tints the contours."""
    inks = 255 * np.array([style(index)["color"][:3] for index in range(10)])
    edges = [share * inks + (1 - share) * 225 for share in (1, 0.8, 0.6, 0.4)]
    greys = np.arange(255, 0, -4)[:, None].repeat(3, axis=1)
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.vstack([greys, *edges]).astype(np.uint8).tobytes())
    return palette
