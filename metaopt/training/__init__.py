"""Unrolls, estimators, the trainer, checkpoints, evaluation and tuning."""

from metaopt.training.callbacks import on_each_step
from metaopt.training.checkpoints import Checkpoint, load
from metaopt.training.comparison import compare
from metaopt.training.estimators import Estimator, Reptile, Surrogate, Truncated
from metaopt.training.evaluation import Exam
from metaopt.training.evolution import ES, PES, ESSingle
from metaopt.training.lessons import Lessons
from metaopt.training.looped import Looped
from metaopt.training.method import Method
from metaopt.training.start import Start
from metaopt.training.trainer import Trainer
from metaopt.training.tuning import tune
from metaopt.training.unroll import Run, Step

ESTIMATORS: dict[str, type[Estimator]] = {
    "truncated": Truncated,
    "reptile": Reptile,
    "es": ES,
    "pes": PES,
    "es_single": ESSingle,
}

__all__ = [
    "ES",
    "ESTIMATORS",
    "PES",
    "Checkpoint",
    "ESSingle",
    "Estimator",
    "Exam",
    "Lessons",
    "Looped",
    "Method",
    "Reptile",
    "Run",
    "Start",
    "Step",
    "Surrogate",
    "Trainer",
    "Truncated",
    "compare",
    "load",
    "on_each_step",
    "tune",
]
