"""The keys of the config that only the command line reads."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from metaopt.arguments import Count, Split, Whole
from metaopt.kernels.backend import Backend

Entries = list[str | dict[str, Any]]
Rate = Annotated[float, Field(ge=1e-12, le=1e8)]


class General(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    seed: int
    device: str
    threads: Count | None
    backend: Backend
    run_dir: str | None
    resume: bool | str | None
    init_from: str | None
    checkpoint: str | None
    optimizers: Entries
    imports: list[str]
    callbacks: dict[str, Any]
    typed: set[str] = set()  # The keys on the command line.


class Evaluation(BaseModel, extra="forbid"):
    split: Split
    steps: Whole
    tasks: Whole
    curve_tasks: Count | None
    baselines: Entries
    tuning_tasks: Count
    rates: tuple[Rate, Rate]
    rates_per_decade: Annotated[Count, Field(le=20)]
    tune_mean_loss: bool
    tune: dict[str, list[float]]
    published: float | None


class Pretraining(BaseModel, extra="forbid"):
    checkpoint: Path | None
    share: Annotated[float, Field(gt=0, lt=1)]
    updates_each: Count
    validate_every: Count
    learner: dict[str, Any]
    optimizer: dict[str, Any]


class WandbSettings(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    name: Literal["wandb"]
    project: str
    entity: str | None
    group: str | None
    run_name: str | None
    tags: list[str]
    mode: Literal["auto", "online", "offline"]
