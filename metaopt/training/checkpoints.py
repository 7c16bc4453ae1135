"""Checkpoints are data: registered names, plain arguments and tensors, in one safetensors file."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from metaopt.errors import UserError
from metaopt.files import atomic, refuse_newer
from metaopt.learners import LEARNERS
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.weights import Weights
from metaopt.optimizers import RULES, Rule
from metaopt.tasks.base import Task
from metaopt.tasks.solver import Solver
from metaopt.training.method import Method
from metaopt.training.start import Start

FORMAT = 1
SHIPPED = Path(__file__).parents[1] / "trained"
_TENSOR = "__tensor__"


class Damaged(UserError):
    """The file cannot be read as a checkpoint."""


def save(path: Path, model: Solver, **contents: Any) -> None:
    """`contents` are nested plain data and tensors."""
    tensors = {f"model.{name}": x for name, x in model.state_dict().items()}

    def file_away(x: Tensor) -> dict[str, str]:
        tensors[name := f"contents.{len(tensors)}"] = x
        return {_TENSOR: name}

    header = json.dumps({"format": FORMAT, "model": model.describe(), **contents}, default=file_away)
    packed = {k: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, x in tensors.items()}
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would let only the owner read the file.
        try:
            safetensors.torch.save_file(packed, scratch, {"metaopt": header})  # `save` makes two more copies.
        except safetensors.SafetensorError as error:
            raise OSError(error) from error
        scratch.chmod(mode)


def marks_of(task: Task) -> dict[str, Any]:
    """The contents that `Checkpoint.check_suits` reads."""
    return {"frozen": task.frozen_digest, "classes": torch.tensor(task.class_keys("train"), dtype=torch.int64)}


def shipped() -> dict[str, Path]:
    """The trained rules that come with the package, by name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.safetensors"))}


def load(path: str | Path) -> Rule:
    """The trained rule in a checkpoint, in a run's folder, or shipped under that name, ready for `TorchOptimizer`."""
    return Checkpoint.read(path).rule().requires_grad_(False)


def build_rule(description: dict[str, Any]) -> Rule:
    arguments = dict(description)
    if "rules" in arguments:
        arguments["rules"] = {pattern: build_rule(part) for pattern, part in arguments["rules"].items()}
    return _registered(RULES, arguments.pop("name"))(**arguments)


def _registered(registry: dict[str, Any], name: str) -> Any:
    if name not in registry:
        raise UserError(
            f"'{name}' is not registered. Import the module that registers it with @rule or @learner (in a command, "
            f"'imports=[MODULE]'), or use: {', '.join(registry)}."
        )
    return registry[name]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    contents: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, where: str | Path, device: torch.device | str = "cpu") -> "Checkpoint":
        path = Path(where).expanduser()
        path = path / "best.safetensors" if path.is_dir() else path
        path = path if path.is_file() else shipped().get(str(where), path)
        if not path.is_file():
            raise UserError(
                f"There is no checkpoint at {path}. Name a run's folder or its best.safetensors, "
                f"or a shipped rule: {', '.join(shipped())}."
            )
        try:
            with safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name).to(device, copy=True) for name in file.keys()}  # noqa: SIM118
                contents = json.loads(
                    file.metadata()["metaopt"], object_hook=lambda x: tensors[x[_TENSOR]] if _TENSOR in x else x
                )
            refuse_newer(path, contents["format"], FORMAT)
            contents["model"] = dict(contents["model"])
        except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise Damaged(
                f"{path} is cut off, or is not a metaopt checkpoint. Copy it again, or name a run's best.safetensors."
            ) from error
        return cls(path, contents, {k.removeprefix("model."): x for k, x in tensors.items() if k.startswith("model.")})

    @property
    def layout(self) -> Layout:
        """That of the optimizee which a method was trained on."""
        shapes = {name: tuple(shape) for name, shape in self.contents["model"]["layout"].items()}
        return Layout(shapes, tuple(self.contents["model"].get("head", ())))

    def rule(self) -> Rule:
        if "learner" in self.contents["model"]:
            raise UserError(f"{self.path} holds a few-shot learner, which has no update rule. Use `metaopt evaluate`.")
        rule = self._unweighted().rule
        self.fill(rule, "rule.")
        return rule

    def model(self, task: Task) -> Solver:
        """The method or learner, with its trained weights."""
        model = self._unweighted()
        model.bind(task)
        self.fill(model)
        self.check_suits(model, task)
        return model

    def check_suits(self, model: Solver, task: Task) -> None:
        """A learned start or embedding needs the frozen weights that it was trained with, and unseen classes."""
        if "frozen" not in self.contents or not any(isinstance(part, Weights) for part in model.modules()):
            return
        held_out = [*task.class_keys("validation"), *task.class_keys("test")]
        if seen := {*self.contents["classes"].tolist()}.intersection(held_out):
            raise UserError(
                f"{self.path} was trained on {len(seen)} of the classes that this task holds out, so its scores would "
                "be too high. Restore the split that it had, or train again."
            )
        if not math.isclose(self.contents["frozen"], task.frozen_digest, rel_tol=1e-5, abs_tol=1e-3):
            raise UserError(
                f"{self.path} was trained on a network with other frozen weights, which it does not hold. "
                "Load the same ones, or seed torch alike before you build the network."
            )

    def fill(self, module: torch.nn.Module, prefix: str = "") -> None:
        stored = {name.removeprefix(prefix): x for name, x in self.weights.items() if name.startswith(prefix)}
        found, needed = ({name: tuple(x.shape) for name, x in d.items()} for d in (stored, module.state_dict()))
        if found != needed:
            name = min(name for name in found | needed if found.get(name) != needed.get(name))
            raise UserError(
                f"{self.path} was trained with another method or network: its {prefix}{name} is "
                f"{found.get(name, 'absent')}, against {needed.get(name, 'none')} here. Use the settings of its run."
            )
        module.load_state_dict(stored)

    def _unweighted(self) -> Any:
        try:
            description = self.contents["model"]
            with torch.random.fork_rng([]):  # Building draws initial weights.
                if "learner" in description:
                    arguments = dict(description["learner"])
                    return _registered(LEARNERS, arguments.pop("name"))(**arguments)
                rule = build_rule(description["rule"])
                rule.bind(self.layout)
            return Method(rule, Start(**description["start"]))
        except (KeyError, TypeError, AttributeError, pydantic.ValidationError) as error:
            raise UserError(
                f"{self.path} does not describe a metaopt method. Name a run's best.safetensors."
            ) from error
