"""Tasks on a user's own `Dataset`: fitting a network to it, or few-shot episodes from its classes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from metaopt.arguments import Count, Split, checked
from metaopt.data.datasets import Collate, Examples, read_datasets
from metaopt.data.splits import SPLITS
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.mapping import OverRows
from metaopt.optimizees.mlp import MLP
from metaopt.optimizees.optimizee import Network, Precision
from metaopt.optimizees.rows import for_rows
from metaopt.tasks.class_episodes import ClassEpisodes
from metaopt.tasks.classification import accuracy
from metaopt.tasks.fitting import Fitting, Measure

_IGNORED = -100  # As in torch's cross-entropy.
_ONE_IN = 5  # Of the training examples, or classes, for each split that is not given.


def _shares(given: dict[str, Any], count: int, what: str) -> dict[str, Tensor]:
    """The numbers below `count` that go to the training split and to each missing one, in a fixed random order."""
    missing, share = [split for split in SPLITS if split not in given], max(count // _ONE_IN, 1)
    if count <= share * len(missing):
        raise UserError(f"The train data set has {count} {what}, too few to hold any out. Add some.")
    order = Draws.of(0, "split", range(1)).distinct(count, count)[0]
    parts = order.split([count - share * len(missing), *[share] * len(missing)])
    return {split: part.sort().values for split, part in zip(["train", *missing], parts, strict=True)}


def _read(datasets: tuple[Any, ...], collate: Collate, disjoint: bool = False) -> dict[str, Examples]:
    given = zip(SPLITS, datasets, strict=True)
    return read_datasets({name: x for name, x in given if x is not None or name == "train"}, collate, disjoint)


def _input_shape(examples: Examples) -> tuple[int, ...]:
    return tuple(tree_leaves(examples.inputs)[0].shape[1:]) or (1,)


def _typed(tensors: Any, dtype: torch.dtype) -> Any:
    return tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, tensors)


def _is_class(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


class DatasetFitting(Fitting):
    """Fits a network to `train` in meta-training, and to `test` when it is scored.

    A split that is not given takes a fifth of `train`. `loss(outputs, targets)` is one network's mean over a batch: by
    default the cross-entropy for whole numbers, and else the squared error. A function that builds the network is
    told `outputs`: by default the number of classes, or of values in a target.
    """

    @checked
    def __init__(
        self,
        train: Any,
        validation: Any = None,
        test: Any = None,
        network: Network = MLP,
        loss: Callable[[Tensor, Any], Tensor] | None = None,
        outputs: Count | None = None,
        batch_size: Count = 128,
        collate: Collate = default_collate,
        precision: Precision = "float32",
    ) -> None:
        given = _read((train, validation, test), collate)
        whole = given["train"]
        self.splits = given | {name: whole.at(x) for name, x in _shares(given, whole.size, "examples").items()}
        self.fingerprint = "".join(x.fingerprint for x in given.values())
        if loss is None and not isinstance(whole.targets, Tensor):
            raise UserError("An example has several targets. Pass a `loss(outputs, targets)` that takes them.")
        self.classifies = _is_class(whole.targets)
        self.user_loss, self._over_rows = loss or (_cross_entropy if self.classifies else _squared_error), OverRows()
        if self.classifies and loss is None:
            for name, examples in given.items():
                _check_labels(name, examples)
        classes = 1 + max(int(x.targets.max()) for x in given.values()) if self.classifies else 0
        outputs = outputs or classes or tree_leaves(whole.targets)[0][0].numel()
        super().__init__(network, _input_shape(whole), outputs, batch_size, precision)
        self._check_loss(classes if loss is None else 0)

    def _check_loss(self, classes: int) -> None:
        shape, (_, targets) = self.optimizee.output_shape, self.examples("train", torch.zeros(1, 2, dtype=torch.long))
        if classes and shape[-1:] < (classes,):
            raise UserError(f"The labels go up to {classes - 1}, and the optimizee's outputs are {shape}. Add outputs.")
        try:
            value = self.user_loss(torch.full((2, *shape), 0.5, dtype=self.dtype), tree_map(lambda x: x[0], targets))
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise UserError(
                f"The loss cannot compare outputs of shape {shape} with this data set's targets: {error}. "
                "Change the optimizee's outputs, or pass another `loss`."
            ) from error
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError("The loss must be a tensor with a single number. Return the mean over the batch.")

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        self.splits = tree_map(lambda x: x.to(device), self.splits)
        return super().to(device, dtype)

    def count(self, split: str) -> int:
        return self.splits[split].size

    def examples(self, split: str, numbers: Tensor) -> tuple[Any, Any]:
        return _typed(self.splits[split].at(numbers), self.dtype)

    def criterion(self, outputs: Tensor, targets: Any) -> Tensor:
        return self._over_rows(self.user_loss, outputs, tree_map(lambda x: for_rows(x, len(outputs)), targets))

    def counted(self, targets: Any) -> Tensor:
        return _labelled(targets).sum() if self.classifies else super().counted(targets)

    def held_out_measures(self) -> dict[str, Measure]:
        shape = self.optimizee.output_shape
        one_label = self.classifies and self.splits["train"].targets.ndim == len(shape) == 1 and shape[0] > 1
        return super().held_out_measures() | ({"held_out_accuracy": _accuracy} if one_label else {})


def _labelled(targets: Tensor) -> Tensor:
    return targets.long() != _IGNORED


def _check_labels(split: str, examples: Examples) -> None:
    labels, tokens = examples.targets, examples.inputs.get("input_ids") if isinstance(examples.inputs, dict) else None
    if not (given := _labelled(labels)).any():
        raise UserError(f"All labels of the {split} data set are {_IGNORED}. Leave it out, or give a labelled one.")
    if labels[given].long().lt(0).any():
        raise UserError("Some labels are negative. Number the classes from 0, or pass a `loss` that takes them.")
    if tokens is not None and tokens.shape == labels.shape and (tokens == labels)[given].all():
        raise UserError(
            "The labels are the input_ids, so the network would only learn to copy them. For a causal language model, "
            "shift them: {'input_ids': tokens[:-1], 'labels': tokens[1:]}. Or pass a `loss` of your own."
        )


def _cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Classes are the last axis, so there may be a label for each token. A batch with no label has a loss of 0."""
    total = functional.cross_entropy(outputs.flatten(0, -2), targets.flatten().long(), reduction="sum")
    return total / _labelled(targets).sum().clamp(min=1)


def _accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    return accuracy(outputs, targets) / _labelled(targets).to(outputs.dtype).mean()


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(outputs, targets.reshape(outputs.shape))


class _Classes(NamedTuple):
    names: tuple[str, ...]
    counts: tuple[int, ...]


class DatasetEpisodes(ClassEpisodes):
    """Each example's target is its class. A split that is not given takes a fifth of the classes of `train`."""

    @checked
    def __init__(
        self, train: Any, validation: Any = None, test: Any = None, collate: Collate = default_collate, **episode: Any
    ) -> None:
        given = _read((train, validation, test), collate, disjoint=True)
        if not all(_is_class(x.targets) and x.targets.ndim == 1 for x in given.values()):
            raise UserError("Episodes need one class for each example. Make each target a whole number or a string.")
        whole = given["train"]
        labels = whole.targets.unique()
        shares = _shares(given, len(labels), "classes")
        splits = given | {name: whole.at(torch.isin(whole.targets, labels[x])) for name, x in shares.items()}
        self.fingerprint = "".join(x.fingerprint for x in given.values())
        self.inputs = {name: x.at(x.targets.argsort(stable=True)).inputs for name, x in splits.items()}
        classes = {}
        for name, x in splits.items():
            labels, counts = x.targets.unique(return_counts=True)
            classes[name] = _Classes(tuple(map(str, labels.tolist())), tuple(counts.tolist()))
        example = whole.at(torch.zeros(1, 2, dtype=torch.long)).inputs
        super().__init__(classes, _input_shape(whole), example=example, **episode)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        self.inputs = tree_map(lambda x: x.to(device), self.inputs)
        return super().to(device, dtype)

    def examples(self, split: Split, numbers: Tensor, draws: Draws) -> Any:
        return _typed(tree_map(lambda x: x[numbers], self.inputs[split]), self.dtype)
