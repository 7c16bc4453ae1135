"""Meta-learning in PyTorch: learned optimizers and few-shot learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metaopt import learners, optimizees, optimizers, tasks, training
    from metaopt.errors import UserError
    from metaopt.kernels.backend import backend
    from metaopt.optimizers.adapter import TorchOptimizer
    from metaopt.reporting.saving import save_run
    from metaopt.training.checkpoints import load

__all__ = [
    "TorchOptimizer",
    "UserError",
    "backend",
    "learners",
    "load",
    "optimizees",
    "optimizers",
    "save_run",
    "tasks",
    "training",
]

_HOMES = {
    "TorchOptimizer": "optimizers.adapter",
    "UserError": "errors",
    "backend": "kernels.backend",
    "load": "training.checkpoints",
    "save_run": "reporting.saving",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, which keeps torch off the path of `metaopt --help`."""
    if name not in __all__:
        raise AttributeError(f"module 'metaopt' has no attribute '{name}'")
    return (
        getattr(import_module(f"metaopt.{_HOMES[name]}"), name) if name in _HOMES else import_module(f"metaopt.{name}")
    )
