"""Episodes from learn2learn: one of its benchmarks, or a user's own `Taskset`s."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from metaopt import files
from metaopt.arguments import Count, Split, checked
from metaopt.data.splits import SPLITS
from metaopt.draws import Draws, seeded
from metaopt.errors import UserError
from metaopt.tasks.episodes import Episodes, Size

Benchmark = Literal["omniglot", "mini-imagenet", "tiered-imagenet", "fc100", "cifarfs"]


@contextmanager
def _all_seeded(key: int) -> Iterator[None]:
    """learn2learn draws from Python's and NumPy's global generators, and its image transforms from torch's."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(key)
    np.random.seed(key % 2**32)
    try:
        with seeded(key, torch.device("cpu")):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Learn2Learn(Episodes):
    """`tasksets` are the training, validation and test `Taskset`. Each must give shots + queries images a class."""

    @checked
    def __init__(
        self,
        benchmark: Benchmark = "cifarfs",
        tasksets: Sequence[Any] | None = None,
        ways: Count = 5,
        shots: Count = 1,
        queries: Count = 15,
        data_dir: Path | None = None,
        **episode: Any,
    ) -> None:
        tasksets = tasksets or _benchmark(benchmark, ways, shots + queries, files.data_dir(data_dir))
        if len(tasksets) != len(SPLITS):
            raise UserError("Give three tasksets: for training, validation and testing.")
        self.tasksets = dict(zip(SPLITS, tasksets, strict=True))
        examples = [self._episode(0, split, Size(ways, shots, queries)) for split in SPLITS]
        super().__init__(tuple(examples[0].shape[2:]), ways=ways, shots=shots, queries=queries, **episode)
        self.check("train", self.train_size)

    def draw(self, draws: Draws, split: Split, size: Size) -> dict[str, Tensor]:
        images = torch.stack([self._episode(key, split, size) for key in draws.keys.tolist()]).to(
            self.device, self.dtype
        )
        support, query = images.split([size.shots, size.queries], 2)
        return {"support": support.flatten(1, 2), "query": query.flatten(1, 2)}

    def _episode(self, key: int, split: str, size: Size) -> Tensor:
        """[ways, shots + queries, ...], with the classes and each one's images in random order."""
        taskset, each = self.tasksets[split], size.shots + size.queries
        with _all_seeded(key):
            images, labels = taskset.get_task(taskset.sample_task_description())  # `sample` would cache episodes.
            classes, counts = labels.unique(return_counts=True)
            if len(classes) != size.ways or counts.min() < each:
                raise UserError(
                    f"The {split} taskset gives {len(classes)} classes of {counts.min()} images, and an episode needs "
                    f"{size.ways} of {each}. Make task.ways, task.shots and task.queries agree with it."
                )
            members = [images[labels == label] for label in classes[torch.randperm(size.ways)]]
            return torch.stack([x[torch.randperm(len(x))[:each]] for x in members])


def _benchmark(name: Benchmark, ways: int, images: int, root: Path) -> Sequence[Any]:
    try:
        import learn2learn
    except ImportError as error:
        raise UserError("learn2learn is not installed. Run scripts/install-learn2learn from the checkout.") from error
    try:
        with _all_seeded(0):  # Its Omniglot is split at random.
            tasksets = learn2learn.vision.benchmarks.get_tasksets(name, ways, images, ways, images, root=str(root))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"learn2learn cannot load {name} ({error}). Put its files in {root}, or set data_dir."
        ) from error
    if name == "omniglot":  # As shipped, each of its splits draws from all 1,623 characters.
        for taskset in tasksets:
            sampler = learn2learn.data.transforms.FusedNWaysKShots
            everything = taskset.task_transforms[0].dataset
            taskset.task_transforms[0] = sampler(everything, ways, images, filter_labels=list(taskset.dataset.labels))
    return tasksets
