"""Predicting the next byte of a text."""

import zlib
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from metaopt.arguments import Count, checked
from metaopt.data.splits import SPLITS
from metaopt.data.text import load_text
from metaopt.errors import UserError
from metaopt.optimizees.optimizee import Network, Precision
from metaopt.optimizees.rows import for_rows
from metaopt.optimizees.transformer import Transformer
from metaopt.tasks.fitting import Fitting

_BYTES = 256
_ONE_IN = 10  # Of the text, for validation, and as much for testing.


class Text(Fitting):
    """An example is `context` consecutive bytes, and the loss is the cross-entropy of each next one, in nats.

    The first 80% of the text is the training split; the validation and test splits follow.
    """

    @checked
    def __init__(
        self,
        network: Network = Transformer,
        path: Path | None = None,
        context: Annotated[Count, Field(le=4096)] = 64,
        batch_size: Count = 32,
        precision: Precision = "float32",
    ) -> None:
        text = load_text(path and path.expanduser())
        held = len(text) // _ONE_IN
        if held <= context:
            raise UserError(
                f"The text has {len(text):,} bytes, and three splits need {_ONE_IN * (context + 1):,}. "
                "Set task.path to a longer text, or lower task.context."
            )
        parts = torch.frombuffer(bytearray(text), dtype=torch.uint8).split([len(text) - 2 * held, held, held])
        self.text = dict(zip(SPLITS, parts, strict=True))
        self.context, self.fingerprint = context, f"{zlib.crc32(text):08x}"
        super().__init__(network, (context,), _BYTES, batch_size, precision)
        self.check_outputs(context, _BYTES)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        self.text = {name: x.to(device) for name, x in self.text.items()}
        return super().to(device, dtype)

    def count(self, split: str) -> int:
        return len(self.text[split]) - self.context

    def scored(self, split: str) -> Tensor:
        """Windows that do not overlap."""
        return torch.arange(0, self.count(split), self.context, device=self.device)

    def examples(self, split: str, numbers: Tensor) -> tuple[Tensor, Tensor]:
        windows = self.text[split].unfold(0, self.context + 1, 1)[numbers].long()
        return windows[..., :-1], windows[..., 1:]

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        following = for_rows(targets, len(outputs))[..., None]
        return -functional.log_softmax(outputs, 3).gather(3, following).mean((1, 2, 3))
