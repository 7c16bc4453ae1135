"""Turns any picture into square uint8 pixels."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from metaopt.data.sources import Source
from metaopt.errors import UserError

MAX_SIZE = 1024
_MODES = {1: "L", 3: "RGB"}
# Pillow goes by content, not by suffix, and would hand a PostScript file to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class ImageFormat:
    """The side length and the channels that all images of a data set are brought to."""

    size: int
    channels: int

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_SIZE:
            raise UserError(f"The image size is {self.size}. Set task.image_size between 1 and {MAX_SIZE}.")
        if self.channels not in _MODES:
            raise UserError(f"Images cannot have {self.channels} channels. Choose 1 (grey) or 3 (RGB).")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels

    def decode(self, file: Source) -> np.ndarray:
        with file.open() as stream:
            try:
                image = Image.open(stream, formats=_FORMATS)
                if image.mode == "F" and (0 < (top := np.asarray(image).max()) <= 1 or top > 255):
                    raise UserError(f"{file.location} holds floats up to {top:g}, not 0 to 255. Save it with 8 bits.")
                ImageOps.exif_transpose(image, in_place=True)
                return self.fit(_on_white(_eight_bit(image)))
            except Image.DecompressionBombError as error:
                raise UserError(f"{file.location} has too many pixels. Shrink it or remove it. {error}") from error
            except UnidentifiedImageError as error:
                raise file.unreadable("it is not an image") from error
            except (SyntaxError, ValueError) as error:
                raise file.unreadable(error) from error

    def fit(self, image: Image.Image) -> np.ndarray:
        """Lanczos with no crop, as the usual 84x84 edition of miniImageNet is made."""
        resized = image.convert(_MODES[self.channels]).resize((self.size, self.size), Image.Resampling.LANCZOS)
        return np.asarray(resized).reshape(self.shape)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey, which turns nearly all of it white."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
