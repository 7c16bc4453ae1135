"""Images of ten classes, with their labels."""

from typing import NamedTuple

import numpy as np

CLASSES = 10


class Labelled(NamedTuple):
    images: np.ndarray  # uint8 [N, height, width], or [N, height, width, 3] in colour
    labels: np.ndarray  # uint8 [N]

    def hold_out(self, one_in: int) -> dict[str, "Labelled"]:
        """The last images are the validation split."""
        cut = len(self.labels) - max(len(self.labels) // one_in, 1)
        return {
            "train": Labelled(self.images[:cut], self.labels[:cut]),
            "validation": Labelled(self.images[cut:], self.labels[cut:]),
        }
