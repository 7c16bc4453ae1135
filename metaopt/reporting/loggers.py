"""Where metrics go as a run proceeds. This is the only module that knows W&B."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from metaopt.arguments import checked
from metaopt.reporting.tables import scores_table

INIT_SECONDS, FINISH_SECONDS = 30, 300  # Left alone, W&B waits for a lost server for ever.
SUMMARY = ("status", "updates", "train_seconds", "validation", "error", "scores")
messages = logging.getLogger("metaopt")


class Logger:
    """Logs nothing."""

    def log(self, metrics: dict[str, Any]) -> None:
        """Takes one row of metrics, with its `update`."""

    def close(self, result: dict[str, Any], files: list[Path]) -> None:
        """Takes the run's result, whatever its outcome, with its pictures and its checkpoint."""


class WandbLogger(Logger):
    """Logs to Weights & Biases, with its files in `folder`. A failure of W&B costs one warning, and never the run.

    `mode="auto"` follows `WANDB_MODE`; without it, the run is online if the user is logged in. Nothing prompts.
    The same `run_id` goes on with the same W&B run. A sweep agent overrides the id, the project and the entity.
    """

    @checked
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        run_id: str,
        project: str = "metaopt",
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["auto", "online", "offline"] = "auto",
    ) -> None:
        self._run: Any = None
        self._failed = False
        self._defined: set[str] = set()
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # Its reports go out even from offline runs.
        os.environ.setdefault("WANDB_SILENT", "true")
        with self._guarded():
            import wandb

            chosen = _choose_mode(mode)
            settings = wandb.Settings(
                console="off",
                init_timeout=INIT_SECONDS,
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
                x_disable_stats=chosen != "online",  # Hardware monitors may query local services.
                x_disable_machine_info=chosen != "online",
            )
            self._run = wandb.init(
                dir=folder,
                config=config,
                id=run_id,
                resume="allow",
                reinit="create_new",
                project=project,
                entity=entity,
                group=group,
                name=name,
                tags=list(tags) or None,
                mode=chosen,
                settings=settings,
            )
            for key, section in config.items():  # An agent that sweeps `optimizer: adam` hides that whole section.
                if isinstance(section, dict) and not isinstance(self._run.config.get(key), dict):
                    self._run.config.update({f"{key}_config": section}, allow_val_change=True)
            if chosen == "online":
                messages.info("W&B: %s", self._run.url)

    def log(self, metrics: dict[str, Any]) -> None:
        if self._run is None or self._failed:
            return
        with self._guarded():
            # Each key is tied to its axis by name, since W&B gives overlapping patterns no order.
            for key in metrics.keys() - self._defined:
                axis = "pretraining/update" if key.startswith("pretraining/") else "update"
                self._run.define_metric(key, step_metric=None if key == axis else axis)
                self._defined.add(key)
            self._run.log({key: value for key, value in metrics.items() if value is not None})

    def close(self, result: dict[str, Any], files: list[Path]) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        with self._guarded():
            _upload(run, result, files)
        with self._guarded():  # Last, so that it overrides the latest logged `validation`.
            run.summary.update({key: result[key] for key in SUMMARY if key in result})
        with self._guarded():
            _finish(run, exit_code=int(result.get("status") != "finished"))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                cause = " ".join(str(error).split()) or type(error).__name__
                messages.warning("W&B failed, which leaves the run and its files unharmed: %s", cause)
            self._failed = True


def _choose_mode(mode: str) -> Literal["online", "offline", "disabled"]:
    import wandb

    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or ("online" if os.environ.get("WANDB_SWEEP_ID") else "auto")
    if mode == "disabled":
        return "disabled"
    if mode in ("offline", "dryrun"):
        return "offline"
    if wandb.login(prompt=False, verify=False):  # Looks only at the environment and the user's files.
        return "online"
    if mode != "auto":
        messages.warning("W&B logs offline. To go online, run `wandb login` and leave WANDB_MODE unset.")
    return "offline"


def _upload(run: Any, result: dict[str, Any], files: list[Path]) -> None:
    import wandb

    media: dict[str, Any] = {
        f"plots/{file.name}": wandb.Image(str(file)) for file in files if file.suffix in (".png", ".gif")
    }
    if records := scores_table(result.get("scores") or {}).records():
        columns: list[Any] = list(dict.fromkeys(name for record in records for name in record))
        media["scores_table"] = wandb.Table(columns, [[record.get(name) for name in columns] for record in records])
    if media:
        run.log(media)
    for file in files:
        if file.suffix == ".safetensors":
            run.log_artifact(file, name=f"model-{run.id}", type="model", aliases=[file.stem])


def _finish(run: Any, exit_code: int) -> None:
    import wandb

    try:
        run.finish(exit_code=exit_code)
    except Exception:
        # W&B's helper process may be dead. Left registered, it fails every later run and prints a traceback at exit.
        with suppress(Exception, SystemExit):
            wandb.teardown()
        raise
