"""From sections of the config to the library's objects."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pydantic
import torch

from metaopt.cli.composing import guess
from metaopt.cli.stored import origin_of
from metaopt.cli.targets import called, imported, instantiated
from metaopt.draws import key_of, seeded
from metaopt.errors import UserError
from metaopt.learners import LEARNERS
from metaopt.optimizees import OPTIMIZEES
from metaopt.optimizers import RULES, Rule
from metaopt.tasks import TASKS, Episodes, Function, Quadratics, StyleTransfer, Surface, Task
from metaopt.tasks.classification import Classification
from metaopt.tasks.images import Images
from metaopt.tasks.solver import Solver
from metaopt.training import ESTIMATORS, Checkpoint, Estimator, Lessons, Looped, Method, Start
from metaopt.training.checkpoints import shipped

Section = dict[str, Any]
_TRUNCATED_KEYS = "objective", "weights", "second_order", "normalize"


@contextmanager
def checking(section: str) -> Iterator[None]:
    """Turns a failed check of arguments into one sentence about a key."""
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(filter(None, [section, *map(str, first["loc"][:1])]))
        if first["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            raise UserError(f"There is no key '{key}' for this choice. Remove it.") from error
        wanted = [x["msg"].removeprefix("Input should be ") for x in error.errors() if x["loc"][:1] == first["loc"][:1]]
        raise UserError(f"{key}={first['input']} is not valid. It should be {', or '.join(wanted)}.") from error


def make(where: str, section: Section, registry: Mapping[str, Callable[..., Any]], *inputs: Any, **more: Any) -> Any:
    """`_target_` names a class to import; otherwise `kind`, or else `name`, is a registered one."""
    if not isinstance(section, dict):
        raise UserError(f"{where} is missing. Choose one: {where}={next(iter(registry))}, for example.")
    arguments = {key: value for key, value in section.items() if key not in ("name", "kind", "label", "_target_")}
    name = section.get("kind", section.get("name"))
    if "_target_" not in section and name not in registry:
        known = list(registry)
        raise UserError(f"{where} cannot be '{name}'. {guess(str(name), known)}Choose from: {', '.join(known)}.")
    arguments = {key: x if key in more else instantiated(x) for key, x in arguments.items()} | more
    with checking(where):
        if "_target_" in section:
            return called(section["_target_"], arguments, inputs)
        return registry[str(name)](*inputs, **arguments)


def build_device(name: str) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError as error:
        raise UserError(f"device={name} is not a device. Use auto, cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"device={name} is not supported. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device={name}, but PyTorch finds {torch.cuda.device_count()} CUDA GPUs. "
            "Use device=cpu, or install a CUDA build of PyTorch and a driver."
        )
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def build_task(config: Section) -> Task:
    section, more = config["task"], dict[str, Any]()
    kind = None if "_target_" in section else TASKS.get(section.get("kind", section.get("name")))
    if not config["optimizee"] and isinstance(kind, type) and issubclass(kind, Classification):
        raise UserError(f"task={section['name']} needs a network. Choose one: optimizee={' or '.join(OPTIMIZEES)}.")
    if config["optimizee"]:
        if kind in (Function, Quadratics, StyleTransfer, Surface):
            raise UserError(f"task={section['name']} optimizes a plain vector, not a network. Leave out `optimizee`.")
        more["network"] = partial(make, "optimizee", config["optimizee"], OPTIMIZEES)
    return make("task", section, TASKS, **more)


def build_task_on(device: torch.device, config: Section) -> Task:
    with seeded(0, device):  # A user's data set may be drawn at random, and every run must find the same.
        return build_task(config).to(device)


def task_for(entry: str | Section, task: Task, config: Section, typed: set[str]) -> Task:
    """On episodes, a listed checkpoint keeps its own network and batch norm, which belong to its method."""
    name = _name_of(entry)
    if not (isinstance(task, Episodes) and _is_checkpoint(name)):
        return task
    stored = origin_of(name).get("config", {})
    if "batch_norm" not in stored.get("task", {}):
        return task
    own = dict(config)
    if "batch_norm" in config["task"] and "task.batch_norm" not in typed:
        own["task"] = config["task"] | {"batch_norm": stored["task"]["batch_norm"]}
    network = stored["optimizee"]
    if config["optimizee"] and "_target_" not in repr([network, config["optimizee"]]):  # Nothing stored is imported.
        changes = {key: x for key, x in config["optimizee"].items() if f"optimizee.{key}" in typed}
        own["optimizee"] = network and network | changes
    return task if own == config else build_task_on(task.device, own)


def _name_of(entry: str | Section) -> str:
    return str(entry.get("name") if isinstance(entry, dict) else entry)


def _is_checkpoint(name: str) -> bool:
    return name not in RULES and (
        name.endswith(".safetensors") or "/" in name or Path(name).is_dir() or name in shipped()
    )


def build_rule(where: str, section: Section) -> Rule:
    parts = section.get("rules") if isinstance(section, dict) else None
    more = {"rules": {key: build_rule(f"{where}.rules", part) for key, part in parts.items()}} if parts else {}
    return make(where, section, RULES, **more)


def build_start(config: Section) -> Start:
    with checking("start"):
        return Start(**config["start"])


def build_model(config: Section) -> Solver:
    if not config["learner"]:
        return Method(build_rule("optimizer", config["optimizer"]), build_start(config))
    if config["optimizer"]:
        raise UserError("A learner adapts no weights, so it takes no optimizer. Leave out one of the two.")
    return make("learner", config["learner"], LEARNERS)


def build_estimator(config: Section) -> Estimator:
    section = config["estimator"]
    kind = imported(section["_target_"]) if "_target_" in section else ESTIMATORS.get(section.get("name"), Estimator)
    accepted = inspect.signature(kind).parameters
    if section.get("second_order") and "noise" in section:
        raise UserError("Evolution strategies take no derivatives. Set estimator.second_order=false.")
    shared = {"objective": config["objective"]} | section  # The truncated estimator's keys are in every config.
    own = {key: x for key, x in shared.items() if key in accepted or key not in _TRUNCATED_KEYS}
    return make("estimator", own, ESTIMATORS)


def build_lessons(config: Section, task: Task) -> Lessons:
    with checking("mixture"):
        families = [_Family.model_validate(family) for family in config["mixture"]]
    tasks = []
    for number, family in enumerate(families):
        chooser = random.Random(key_of(config["seed"], "mixture", number))
        for _ in range(family.count):
            drawn = {"task": _drawn(family.task, chooser), "optimizee": _drawn(family.optimizee, chooser)}
            if config["data_dir"] and _reads_data(TASKS.get(drawn["task"].get("name", ""))):
                drawn["task"].setdefault("data_dir", config["data_dir"])
            tasks.append(build_task(drawn).to(task.device))
    teacher = build_rule("teacher", config["teacher"]) if config["imitation"] else None
    with checking(""):
        keys = "tasks_per_update", "scaling", "scaling_of", "vanishing", "imitation"
        return Lessons(mixture=tasks, teacher=teacher, **{key: config[key] for key in keys})


class _Family(pydantic.BaseModel, extra="forbid"):
    """`count` tasks of a mixture. Wherever a value is a list, each of them takes one of its items at random."""

    task: Section
    optimizee: Section = {}
    count: Annotated[int, pydantic.Field(ge=1, le=1000)] = 1


def _reads_data(kind: Any) -> bool:
    return bool(kind) and (issubclass(kind, Images) or "data_dir" in inspect.signature(kind).parameters)


def _drawn(section: Section, chooser: random.Random) -> Section:
    return {key: chooser.choice(x) if x and isinstance(x, list) else x for key, x in sorted(section.items())}


def build_checkpoint(path: str | Path, task: Task) -> tuple[str, Solver]:
    """The trained model, under the name of its preset."""
    checkpoint = Checkpoint.read(path)
    model = checkpoint.model(task)
    return str((checkpoint.contents.get("origin") or {}).get("label", model.name)), model


def build_contestant(entry: str | Section, task: Task, start: Start) -> tuple[str, Solver, bool]:
    """An entry of `optimizers`: its label, its solver, and whether to tune it. A given `lr` is kept."""
    section, name = entry if isinstance(entry, dict) else {"name": entry}, _name_of(entry)
    arguments = {key: value for key, value in section.items() if key not in ("name", "label")}
    if _is_checkpoint(name):
        label, solver = build_checkpoint(name, task)
        if arguments:
            if not isinstance(solver, Method):
                raise UserError(f"{name} holds a learner, which has no {min(arguments)}. List it by its name alone.")
            for key in arguments:
                solver.rule.hyperparameter(key)
            solver.rule = solver.rule.adjusted(f"the list entry {name}", **arguments)
        return _labelled(section, label, arguments), solver, False
    if "." in name:
        kind = imported(name)
        if not (inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)):
            raise UserError(f"{name} is not a torch.optim.Optimizer class. Name one, such as torch.optim.LBFGS.")
        with checking("optimizers"):
            solver = Looped(kind, start, **arguments)
    else:
        solver = Method(build_rule("optimizers", section), start)
        if not solver.tunable:
            raise UserError(f"{name} has to be meta-trained first. List its checkpoint instead.")
    return _labelled(section, solver.name, arguments), solver, "lr" not in arguments


def _labelled(entry: Section, name: str, arguments: Section) -> str:
    return str(entry.get("label", " ".join([name, *(f"{key}={value}" for key, value in arguments.items())])))
