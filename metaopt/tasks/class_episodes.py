"""Episodes drawn from examples that are sorted by class."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from metaopt.arguments import Split
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.tasks.episodes import Episodes, Size


class Classes(Protocol):
    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def counts(self) -> tuple[int, ...]: ...


class ClassEpisodes(Episodes):
    """Classes are drawn without replacement and labelled in the order drawn, and no example is drawn twice.

    A subclass writes `examples`.
    """

    noun = "examples"

    def __init__(self, splits: Mapping[str, Classes], input_shape: tuple[int, ...], **episode: Any) -> None:
        self.splits = splits
        self.counts = {name: torch.tensor(split.counts) for name, split in splits.items()}
        self._most = {name: int(max(split.counts, default=0)) for name, split in splits.items()}
        super().__init__(input_shape, **episode)
        self.check("train", self.train_size)
        self.check("validation", self.size)
        self.check("test", self.size)

    def examples(self, split: Split, numbers: Tensor, draws: Draws) -> Any:
        """The inputs [problems, B, ...] with these numbers [problems, B]."""
        raise NotImplementedError

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        self.counts = {name: x.to(device) for name, x in self.counts.items()}
        return super().to(device, dtype)

    def classes(self, split: Split) -> int:
        return len(self.splits[split].names)

    def check(self, split: Split, size: Size) -> None:
        classes = self.splits[split]
        if len(classes.names) < size.ways:
            raise UserError(
                f"The {split} split has {len(classes.names)} classes, and an episode needs {size.ways}. "
                "Add classes or lower the number of ways."
            )
        count, name = min(zip(classes.counts, classes.names, strict=True))
        if count < size.shots + size.queries:
            raise UserError(
                f"Class '{name}' of the {split} split has {count} {self.noun}, and an episode needs "
                f"{size.shots + size.queries} ({size.shots} shots and {size.queries} queries). "
                f"Add {self.noun}, or lower task.shots or task.queries"
                + (", or train_shots or train_queries of the task or the learner." if split == "train" else ".")
            )

    def choose(self, draws: Draws, split: Split, size: Size) -> tuple[Tensor, Tensor]:
        """Classes [problems, ways] and the numbers of their examples [problems, ways, shots + queries]."""
        counts, most = self.counts[split], self._most[split]
        classes = draws.fork("classes").distinct(len(counts), size.ways)
        absent = torch.arange(most, device=self.device) >= counts[classes, None]
        order = draws.fork("images").integers(2**62, size.ways, most).masked_fill(absent, -1)
        return classes, (counts.cumsum(0) - counts)[classes, None] + order.topk(size.shots + size.queries).indices

    def draw(self, draws: Draws, split: Split, size: Size) -> dict[str, Tensor]:
        classes, numbers = self.choose(draws, split, size)
        parts = zip(("support", "query"), numbers.split([size.shots, size.queries], 2), strict=True)
        return {"classes": classes} | {name: self.examples(split, x.flatten(1), draws.fork(name)) for name, x in parts}
