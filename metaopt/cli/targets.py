"""Users' own code, named in a config by `_target_`.

Hydra's `instantiate` would resolve interpolations a second time, among them those that were escaped in a stored run.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import hydra

from metaopt.errors import UserError

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def imported(path: str) -> Any:
    try:
        return hydra.utils.get_object(path)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import {path} ({error.__cause__ or error}). Check its name, and install its package or add it to "
            "PYTHONPATH."
        ) from error


def instantiated(value: Any) -> Any:
    """Each dict with a `_target_` becomes what that returns."""
    if isinstance(value, list):
        return [instantiated(x) for x in value]
    if not isinstance(value, dict):
        return value
    arguments = {key: instantiated(x) for key, x in value.items()}
    return called(arguments.pop("_target_"), arguments) if "_target_" in value else arguments


def called(path: str, arguments: dict[str, Any], offered: Sequence[Any] = ()) -> Any:
    """`_args_` and `_partial_` mean what they do in Hydra. `offered` arguments come first, if the target wants them."""
    target, keywords = imported(path), dict(arguments)
    positional = keywords.pop("_args_", None)
    if keywords.pop("_partial_", False):
        return partial(target, *positional or (), **keywords)
    if positional is None:
        positional = offered if offered and _wants(target, offered, keywords) else ()
    try:
        return target(*positional, **keywords)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # It was raised inside the user's code.
            raise
        raise UserError(f"Cannot call {path}: {error}. Fit the keys beside its _target_ to its arguments.") from error


def _wants(target: Callable[..., Any], offered: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether its first arguments are left open. `resnet18` and `create_model(model_name=...)` take no input shape."""
    first = list(inspect.signature(target).parameters.values())[: len(offered)]
    if first and first[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return True
    unset = len(first) == len(offered) and all(x.kind in _POSITIONAL and x.name not in keywords for x in first)
    return unset and (first[0].default is inspect.Parameter.empty or "shape" in first[0].name)


def callback(name: str, section: Any) -> Callable[..., Any]:
    if not callable(made := instantiated(section)):
        raise UserError(f"callbacks.{name} is not callable. Give it a _target_, and _partial_=true for a function.")
    return made
