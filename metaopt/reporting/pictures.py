"""What each optimizer painted, beside the pictures that it was given."""

import base64
import io

from matplotlib.figure import Figure
from PIL import Image

from metaopt.errors import UserError
from metaopt.reporting.cells import text

COLUMN_INCHES = 1.6


def pictures_figure(columns: dict[str, str]) -> Figure | None:
    """A column for each label, and in it a picture for each problem."""
    if not columns:
        return None
    try:
        images = [Image.open(io.BytesIO(base64.b64decode(x)), formats=["PNG"]).convert("RGB") for x in columns.values()]
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError("A picture in the run's details.json is damaged. Copy the run again.") from error
    height = COLUMN_INCHES * min(images[0].height / images[0].width, 16) + 0.3
    figure = Figure(figsize=(COLUMN_INCHES * len(images), height), layout="constrained")
    for axes, label, image in zip(figure.subplots(1, len(images), squeeze=False)[0], columns, images, strict=True):
        axes.imshow(image, interpolation="nearest")
        axes.set_title(text(label))
        axes.set_axis_off()
    return figure
