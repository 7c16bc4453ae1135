"""One job: from a config to a folder with a result in it, whatever happens on the way."""

import contextlib
import shlex
import subprocess
import traceback
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

import torch
from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from metaopt.cli import run_folder
from metaopt.cli.building import Section, build_device, build_task_on, checking
from metaopt.cli.commands import COMMANDS, Command
from metaopt.cli.composing import CHOICES, CommandLine, prepare
from metaopt.cli.painter import draw
from metaopt.cli.probe import Probe
from metaopt.cli.settings import General, WandbSettings
from metaopt.cli.stored import STORED, check_targets, with_stored
from metaopt.cli.targets import callback, imported
from metaopt.console import console
from metaopt.errors import UserError
from metaopt.interrupts import terminating_gently
from metaopt.kernels.backend import backend
from metaopt.reporting.keys import key_in
from metaopt.reporting.loggers import Logger, WandbLogger
from metaopt.reporting.tables import print_scores
from metaopt.training import on_each_step, ranks

_OUT_OF_MEMORY = (
    "The device ran out of memory. Lower trainer.meta_batch, trainer.unroll, task.queries or task.image_size, "
    "or use a smaller optimizee."
)


def run_job(line: CommandLine, composed: DictConfig) -> Section:
    """In a sweep, a job that fails is recorded as failed and the others go on."""
    prepare()  # A launcher may have started this process.
    hydra = HydraConfig.get()
    choices = hydra.runtime.choices
    if line.command != "train" and line.sweeps("checkpoint"):
        with contextlib.suppress(UserError):  # The job fails on the same checkpoint, and records that.
            composed, choices = _as_if_alone(line, [*hydra.overrides.task])
    config = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    assert isinstance(config, dict)
    job = _Job(line, {str(key): value for key, value in config.items()}, hydra, choices)
    try:
        with terminating_gently():
            return job.run()
    except Exception as error:
        failure = UserError(_OUT_OF_MEMORY) if isinstance(error, torch.OutOfMemoryError) else error
        if not job.swept or isinstance(failure, run_folder.Clash):
            raise failure from error.__cause__
        cause = failure if isinstance(failure, UserError) else traceback.format_exc()
        console.print(f"Job {hydra.job.num} failed: {cause}")
        return job.record_refusal(failure)


def _as_if_alone(line: CommandLine, overrides: list[str]) -> tuple[DictConfig, Any]:
    """The config and choices of one job, with the settings of its own checkpoint beneath its overrides."""
    alone = with_stored(CommandLine(line.command, overrides, line.other_flags, overrides))
    composed = compose("config", alone.overrides, return_hydra_config=True)
    with open_dict(composed):
        return composed, composed.pop("hydra").runtime.choices


class _Job:
    def __init__(self, line: CommandLine, config: Section, hydra: Any, choices: Any) -> None:
        self.line, self.config, self.swept = line, config, hydra.mode == RunMode.MULTIRUN
        if isinstance(config.get("experiment"), dict):
            raise UserError("This experiment's keys would have no effect. Begin its file with: # @package _global_")
        with checking(""):
            self.general = General(**config)
        self.sweep = Path(hydra.sweep.dir).name if self.swept else None
        self.folder = Path(hydra.runtime.output_dir if self.swept else self.general.run_dir or run_folder.fresh_name())
        self.folder = self.folder.expanduser()
        choices = {group: name for group in CHOICES if (name := choices.get(group))}
        self.record: Section = {"command": line.command, "choices": choices, "config": config}
        self.record |= {"data": None, "devices": []}
        self.record["typed"] = shlex.join(["metaopt", line.command, *self._arguments(hydra)])
        self.result: Section = {"command": line.command, "status": "failed", "updates": 0, "train_seconds": 0.0}
        self.result |= {"validation": None, "scores": {}}

    def run(self) -> Section:
        if self.general.threads:
            torch.set_num_threads(self.general.threads)
        for module in self.general.imports:
            imported(module)
        with (
            ranks.joined(build_device(self.general.device)) as device,
            backend(self.general.backend),
            on_each_step(*(callback(name, x) for name, x in self.general.callbacks.items())),
        ):
            self.folder = ranks.gather(self.folder)[0]
            if ended := self._earlier_result():
                return ended
            self.general.typed = self._typed_keys()
            if self.general.checkpoint and self.line.command != "train":
                check_targets(self.general.checkpoint, self.config, self.general.typed)
            task = build_task_on(device, self.config)
            self.record |= {"data": task.fingerprint, "devices": [_named(device)]}
            self._earlier_result()  # The data is known by now.
            command = (COMMANDS | {"probe": Probe})[self.line.command](self.config, self.general, task)
            ranks.gather(None)  # No rank may find the folder claimed by the first.
            if ranks.index():
                origin = ranks.gather(Section())[0]
                command.run(self.folder, lambda metrics: None, origin, self.result)
                return self.result
            self._logger_arguments()
            with run_folder.claimed(self.folder, self.record) as record:
                return self._run_in_folder(command, record)

    def record_refusal(self, error: Exception) -> Section:
        """A job's earlier files stay as they are."""
        if not (self.folder / "run.json").exists():
            with run_folder.claimed(self.folder, self.record):
                run_folder.write_json(self.folder / "result.json", self.result | {"error": str(error)})
        return self.result

    def _arguments(self, hydra: Any) -> list[str]:
        """Those that run this job alone."""
        if not self.swept:
            return self.line.typed
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        return [*(x for x in overrides if x != STORED), *self.line.other_flags]

    def _typed_keys(self) -> set[str]:
        """For a run that goes on, those of its first command."""
        first = run_folder.read_record(self.folder) if (self.folder / "run.json").exists() else self.record
        return {*map(key_in, shlex.split(first.get("typed", "")))}

    def _earlier_result(self) -> Section | None:
        if not ((self.swept or self.general.resume) and (self.folder / "run.json").exists()):
            run_folder.check_unused(self.folder)
            return None
        run_folder.check_same(self.folder, run_folder.read_record(self.folder), self.record)
        if (path := self.folder / "result.json").exists():
            result = run_folder.read_json(path, status=str, validation=int | float | None, scores=dict)
            if result["status"] in run_folder.ENDED:
                console.print(f"{self.folder} has already ended: {result['status']}.")
                self._show(result)
                return result
        return None

    def _run_in_folder(self, command: Command, record: Section) -> Section:
        console.print(f"Run: {self.folder}")
        arguments = self._logger_arguments()
        logger = Logger() if arguments is None else WandbLogger(self.folder, self.config, record["id"], **arguments)
        result, pictures = self.result, list[Path]()
        result["provenance"] = _provenance(record.get("typed") or self.record["typed"], record)
        try:
            origin = ranks.gather({key: record[key] for key in ("choices", "config")})[0]
            comparison = command.run(self.folder, logger.log, origin, result)
            if comparison.scores:
                run_folder.write_json(self.folder / "details.json", comparison.details, indent=None)
            result["scores"] = comparison.scores
            pictures = draw(self.folder) if result["status"] != "interrupted" else []
            run_folder.write_json(self.folder / "result.json", result)
        except BaseException as error:
            failed = isinstance(error, Exception)
            result |= {"status": "failed", "error": str(error)} if failed else {"status": "interrupted"}
            with contextlib.suppress(UserError):  # The disk may be what failed.
                run_folder.write_json(self.folder / "result.json", result)
            if not isinstance(error, KeyboardInterrupt):  # Submitit requeues a job by the status of its SystemExit.
                raise
        finally:
            logger.close(result, [*pictures, *self.folder.glob("best.safetensors")])
        if result["status"] == "interrupted":
            raise KeyboardInterrupt(self.line.to_resume(self.folder))
        self._show(result)
        return result

    def _logger_arguments(self) -> Section | None:
        if self.config["logger"]["name"] == "none":
            return None
        with checking("logger"):
            settings = WandbSettings(**self.config["logger"])
        name = settings.run_name or (f"{self.sweep}/{self.folder.name}" if self.swept else self.folder.name)
        return settings.model_dump(exclude={"run_name"}) | {"name": name, "group": settings.group or self.sweep}

    def _show(self, result: Section) -> None:
        if result["status"] == "diverged":
            trained = "meta_optimizer.lr or optimizer.lr, or set meta_optimizer.clip_norm"
            remedy = trained if self.line.command == "train" else "the optimizer's lr or evaluation.steps"
            console.print(f"{self.folder} diverged. Lower {remedy}.")
        if not self.swept:
            if result["scores"]:
                print_scores(result["scores"])
            print(f"Results: {self.folder}")


def _named(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def _provenance(command: str, record: Section) -> Section:
    """The commit is that of the folder in which the command was typed."""
    commit = None
    with contextlib.suppress(OSError):
        described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(described, capture_output=True, text=True, check=False).stdout.strip() or None
    versions = {"python": python_version()}
    for name in "metaopt", "torch", "numba", "hydra-core":
        with contextlib.suppress(PackageNotFoundError):  # A checkout on PYTHONPATH has no version.
            versions[name] = version(name)
    device = ", then ".join(record["devices"])
    return {"command": command, "versions": versions, "commit": commit, "device": device, "data": record["data"]}
