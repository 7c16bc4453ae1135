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
    """`tasksets` are the training, validation and test `Taskset`, each with at least shots + queries images a class."""

    @checked
    def __init__(
        self,
        benchmark: Benchmark = "cifarfs",
        tasksets: Any = None,
        ways: Count = 5,
        shots: Count = 1,
        queries: Count = 15,
        train_shots: Count | None = None,
        train_queries: Count | None = None,
        data_dir: Path | None = None,
        **episode: Any,
    ) -> None:
        if tasksets is None:
            images = max(shots + queries, (train_shots or shots) + (train_queries or queries))
            tasksets = _benchmark(benchmark, ways, images, files.data_dir(data_dir))
        if not isinstance(tasksets, Sequence) or [hasattr(x, "get_task") for x in tasksets] != [True] * len(SPLITS):
            raise UserError(
                "task.tasksets needs three learn2learn Tasksets. Give the training, validation and test one."
            )
        self.tasksets = dict(zip(SPLITS, tasksets, strict=True))
        examples = [self._episode(0, split, Size(ways, shots, queries)) for split in SPLITS]
        episode |= {"train_shots": train_shots, "train_queries": train_queries}
        super().__init__(tuple(examples[0].shape[2:]), ways=ways, shots=shots, queries=queries, **episode)
        self.check("train", self.train_size)

    def check(self, split: Split, size: Size) -> None:
        self._episode(0, split, size)

    def draw(self, draws: Draws, split: Split, size: Size) -> dict[str, Tensor]:
        images = torch.stack([self._episode(key, split, size) for key in draws.keys.tolist()])
        support, query = images.to(self.device, self.dtype).split([size.shots, size.queries], 2)
        return {"support": support.flatten(1, 2), "query": query.flatten(1, 2)}

    def _episode(self, key: int, split: str, size: Size) -> Tensor:
        """[ways, shots + queries, ...], with the classes and each one's images in random order."""
        taskset, each = self.tasksets[split], size.shots + size.queries
        with _all_seeded(key):
            try:
                description = taskset.sample_task_description()  # `sample` would cache episodes.
            except ValueError as error:
                raise UserError(
                    f"The {split} taskset has too few classes or images for its episodes ({error}). "
                    "Lower task.ways, task.shots or task.queries, or the numbers in its task transforms."
                ) from error
            images, labels = taskset.get_task(description)
            classes, counts = labels.unique(return_counts=True)
            if len(classes) != size.ways or counts.min() < each:
                raise UserError(
                    f"The {split} taskset gives {len(classes)} classes of {counts.min()} images, and an episode needs "
                    f"{size.ways} of {each}. Make the ways, shots and queries of the task, or the learner, fit it."
                )
            members = [images[labels == label] for label in classes[torch.randperm(size.ways)]]
            return torch.stack([x[torch.randperm(len(x))[:each]] for x in members])


def _benchmark(name: Benchmark, ways: int, images: int, root: Path) -> Sequence[Any]:
    try:
        import learn2learn
    except ImportError as error:
        raise UserError("learn2learn is not installed. Run scripts/install-learn2learn from the checkout.") from error
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _all_seeded(0):  # Its Omniglot is split at random.
            tasksets = learn2learn.vision.benchmarks.get_tasksets(name, ways, images, ways, images, root=str(root))
    except Exception as error:  # Its downloads, archives and pickles each fail in their own way.
        raise UserError(
            f"learn2learn cannot load {name} ({error}). Put its files in {root}, or set data_dir."
        ) from error
    if name == "omniglot":  # As shipped, each of its splits draws from all 1,623 characters.
        for taskset in tasksets:
            sampler = learn2learn.data.transforms.FusedNWaysKShots
            everything = taskset.task_transforms[0].dataset
            taskset.task_transforms[0] = sampler(everything, ways, images, filter_labels=list(taskset.dataset.labels))
    return tasksets
