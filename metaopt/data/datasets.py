"""Reads any `torch.utils.data.Dataset` once, into tensors."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, IterableDataset, default_collate

from metaopt.data.splits import SPLITS, check_disjoint
from metaopt.draws import seeded
from metaopt.errors import UserError

Collate = Callable[[list[Any]], Any]

MAX_BYTES = 4 * 2**30
MAX_EXAMPLES = 2_000_000
_NO_DATASETS = str, Mapping, DataLoader
_TARGET_KEYS = "labels", "label", "targets", "target", "y"
_ITEMS = f"Each item must be (inputs, target), or a dict with one of the keys {', '.join(_TARGET_KEYS)}."


class Examples(NamedTuple):
    """Each is a tensor [N, ...], or a tuple or dict of such."""

    inputs: Any
    targets: Any

    @property
    def size(self) -> int:
        return len(tree_leaves(self)[0])

    @property
    def fingerprint(self) -> str:
        checksum = 0
        for x in tree_leaves(self):
            checksum = zlib.crc32(x.contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"

    def at(self, numbers: Tensor) -> "Examples":
        return tree_map(lambda x: x[numbers], self)


def read_datasets(datasets: dict[str, Any], collate: Collate, disjoint: bool = False) -> dict[str, Examples]:
    """By split. Random transforms are drawn once.

    Targets that are strings become numbers, in alphabetical order. With `disjoint`, none may occur in two splits.
    Numbers may, since each split may count its classes from 0.
    """
    splits = {split: _read(dataset, split, collate) for split, dataset in datasets.items()}
    if all(isinstance(name, str) for x in splits.values() for name in tree_leaves(x.targets)):
        if disjoint:
            check_disjoint(
                {split: {*splits[split].targets} if split in splits else () for split in SPLITS}, "these data sets"
            )
        names = np.unique([name for x in splits.values() for name in x.targets])
        splits = {k: x._replace(targets=torch.from_numpy(names.searchsorted(x.targets))) for k, x in splits.items()}
    for split, examples in splits.items():
        _check(examples, split)
    return tree_map(lambda x: x.detach().cpu(), splits)


def _read(dataset: Any, split: str, collate: Collate) -> Examples:
    with seeded(0, torch.device("cpu")):
        items = list(_within_limits(dataset, split))
        if not items:
            raise UserError(f"The {split} data set is empty. Add examples.")
        try:
            batch = collate([*map(_with_tensors, items)] if collate is default_collate else items)
        except (RuntimeError, TypeError, ValueError, KeyError) as error:
            raise UserError(
                f"The items of the {split} data set cannot be stacked: {str(error)[:200]}. Give the data set a "
                "transform that makes tensors of one shape, or pass a `collate` function that pads them."
            ) from error
    return Examples(*_divided(batch, split))


def _with_tensors(item: Any) -> Any:
    """Hugging Face's rows hold lists of numbers, which torch would stack along the wrong axis."""
    if not isinstance(item, Mapping):
        return item
    return {
        key: torch.tensor(x) if isinstance(x, list) and x and isinstance(x[0], int | float) else x
        for key, x in item.items()
    }


def _check(examples: Examples, split: str) -> None:
    for x in tree_leaves(examples):
        if not isinstance(x, Tensor) or not x.ndim or len(x) != examples.size:
            raise UserError(f"The {split} data set holds {x!r:.40}, where a tensor is needed. Convert it or drop it.")
        if x.is_floating_point() and not x.isfinite().all():
            first = int(x.isfinite().logical_not().nonzero()[0, 0])
            raise UserError(f"Item {first} of the {split} data set holds NaN or infinity. Fill it in or remove it.")


def _within_limits(dataset: Any, split: str) -> Iterator[Any]:
    """With a known length, the first item tells whether all will fit."""
    if not any(hasattr(dataset, name) for name in ("__getitem__", "__iter__")) or isinstance(dataset, _NO_DATASETS):
        raise UserError(f"The {split} data set is a {type(dataset).__name__}. Give a Dataset or a list. {_ITEMS}")
    streamed = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
    length, size = 0 if streamed else len(dataset), 0
    for count, item in zip(itertools.count(1), dataset if streamed else (dataset[n] for n in range(length))):
        size += sum(getattr(x, "nbytes", 8) for x in tree_leaves(item))
        if max(count, length) > MAX_EXAMPLES or size * max(count, length) > MAX_BYTES * count:
            raise UserError(
                f"The {split} data set has more than {MAX_EXAMPLES:,} examples or {MAX_BYTES // 2**30} GiB, and "
                "is held in memory. Take a part of it with torch.utils.data.Subset, or make its items smaller."
            )
        yield item


def _divided(batch: Any, split: str) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and (key := next((key for key in _TARGET_KEYS if key in batch), None)):
        return {name: x for name, x in batch.items() if name != key}, batch[key]
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise UserError(f"The {split} data set has no targets. {_ITEMS}")
    inputs = batch[0] if len(batch) == 2 else tuple(batch[:-1])
    return dict(inputs) if isinstance(inputs, Mapping) else inputs, batch[-1]
