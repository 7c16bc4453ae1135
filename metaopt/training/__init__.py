"""Unrolls, estimators, the trainer, checkpoints, evaluation and tuning."""

from metaopt.training.checkpoints import Checkpoint, load
from metaopt.training.comparison import compare
from metaopt.training.estimators import Estimator, Reptile, Truncated
from metaopt.training.evaluation import Exam
from metaopt.training.looped import Looped
from metaopt.training.method import Method
from metaopt.training.start import Start
from metaopt.training.trainer import Trainer
from metaopt.training.tuning import tune

__all__ = [
    "Checkpoint",
    "Estimator",
    "Exam",
    "Looped",
    "Method",
    "Reptile",
    "Start",
    "Trainer",
    "Truncated",
    "compare",
    "load",
    "tune",
]
