"""Puts the settings of an earlier run beneath the command line. They are data: nothing they name is imported."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from metaopt.cli.composing import CHOICES, CommandLine, quoted
from metaopt.cli.run_folder import check_command, read_record
from metaopt.errors import UserError
from metaopt.reporting.keys import flattened

STORED, NOTHING_STORED = "stored=run", "stored=none"
_EPISODE_KEYS = "ways", "shots", "queries", "batch_size", "batch_norm", "image_size"
_IMAGE_KEYS = "batch_size", "image_size", "grey", "standardize"


def with_stored(line: CommandLine) -> CommandLine:
    resume, checkpoint = line.get("resume"), line.get("checkpoint")
    try:
        if isinstance(resume, str):
            return _resumed(line, resume)
        return _with_checkpoint(line, checkpoint) if line.command != "train" else line
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The settings stored in {resume or checkpoint} are damaged. Copy it again.") from error


def _resumed(line: CommandLine, folder: str) -> CommandLine:
    record = read_record(Path(folder).expanduser())
    check_command(Path(folder), record["command"], line.command)
    chosen = line.choices
    choices = {group: name for group, name in record["choices"].items() if group not in chosen}
    config = {key: x for key, x in record["config"].items() if key not in chosen}
    if "data_dir" in line.given and "task" in config:
        config["task"].pop("data_dir", None)  # Then it follows the new one.
    return _beneath(line, choices, config).plus([], [f"run_dir={quoted(folder)}"])


def _with_checkpoint(line: CommandLine, checkpoint: object) -> CommandLine:
    if line.sweeps("checkpoint"):  # Each job gets its checkpoint's task later, so Hydra cannot check its keys now.
        return replace(line, overrides=[re.sub(r"^(?=(task|optimizee)\.)", "++", x) for x in line.overrides])
    if not checkpoint:
        return line
    if NOTHING_STORED not in line.overrides and "config" in (origin := origin_of(str(checkpoint))):
        line = _as_trained(line, origin["choices"], origin["config"])
    return line.plus(["optimizer=none"], [])


def origin_of(checkpoint: str) -> dict[str, Any]:
    """Its run's `choices` and `config`. One that is shipped, or was trained from Python, has neither."""
    from metaopt.training.checkpoints import Checkpoint

    return Checkpoint.read(checkpoint).contents.get("origin") or {}


def check_targets(checkpoint: str, config: dict[str, Any], typed: set[str]) -> None:
    """A stored `_target_` is not followed, and another must not take its place unnoticed."""
    if typed & {"task", "stored"}:
        return
    stored, now = flattened(origin_of(checkpoint).get("config", {})), flattened(config)
    for key, target in stored.items():
        section = key.partition(".")[0]
        brought = section in ("task", "optimizee") and not any(f"{key}.".startswith(f"{x}.") for x in typed)
        if brought and key.endswith("._target_") and now.get(key) != target:
            raise UserError(
                f"{checkpoint} was trained with {key}={target}, which is never imported from a file. Check it, and "
                f"add it to the command: {shlex.quote(f'++{key}={target}')}"
            )


def _as_trained(line: CommandLine, choices: dict[str, str], config: dict[str, Any]) -> CommandLine:
    """The task, network and scoring of a checkpoint's run. On another task, whatever of them still applies."""
    kept = {key: config[key] for key in ("seed", "task", "optimizee", "evaluation")}
    if config["data_dir"] and Path(str(config["data_dir"])).expanduser().is_dir():  # It may be another machine's.
        kept["data_dir"] = config["data_dir"]
    kept["task"] = {key: x for key, x in config["task"].items() if key != "data_dir"}
    kept["evaluation"] = {key: x for key, x in config["evaluation"].items() if key != "tasks" or x}  # 0 scores nothing.
    kept["evaluation"] |= {"published": None} if any("." in key for key in line.given) else {}
    named = {*line.choices, *filter(line.sweeps, CHOICES)}
    if "task" in named and line.choices.get("task") != choices["task"]:
        new = line.skeleton()
        episodes = "ways" in new["task"] and "ways" in config["task"]
        images = "standardize" in new["task"] and "standardize" in config["task"]
        shared = _EPISODE_KEYS if episodes else _IMAGE_KEYS if images else ()
        kept["task"] = {key: x for key, x in config["task"].items() if key in shared and key in new["task"]}
        kept["evaluation"] = {"steps": config["evaluation"]["steps"]} if episodes else {}
        if not (new["optimizee"] and config["optimizee"]):
            named.add("optimizee")  # The new task brings its own.
    if "trainer.horizon" in line.given:
        kept["evaluation"].pop("steps", None)  # Then they follow it.
    if "optimizee" in named | line.given and line.get("optimizee") != choices["optimizee"]:
        del kept["optimizee"]
    return _beneath(line, {group: choices[group] for group in ("task", "optimizee") if group not in named}, kept)


def _beneath(line: CommandLine, choices: dict[str, str], config: dict[str, Any]) -> CommandLine:
    if odd := [
        name for group, name in choices.items() if group not in CHOICES or not re.fullmatch(r"[\w-]+(/[\w-]+)*", name)
    ]:
        raise UserError(f"The stored run names the config {odd[0]!r}, which is not a plain name. Start a new run.")
    config = {key: x for key, x in config.items() if key not in ("hydra", "defaults", "imports")}
    for section, key in (config, "optimizers"), (config.get("evaluation", {}), "baselines"):
        if "." in "".join(str(x["name"] if isinstance(x, dict) else x) for x in section.get(key, ())):
            del section[key]  # It names a class to import.
    ConfigStore.instance().store("run", _inert(config), group="stored", package="_global_")
    overrides = [re.sub(r"^\+(?!\+)(?=[\w.]+\.)", "++", x) for x in line.overrides]  # The key may be there by now.
    return replace(line, overrides=[*(f"{group}={name}" for group, name in choices.items()), STORED, *overrides])


def _lists_targets(value: Any) -> bool:
    """Hydra does not merge lists, so a stored one would hide the targets in the user's config."""
    return isinstance(value, list) and "_target_" in repr(value)


def _inert(value: Any) -> Any:
    """Without import paths, and with interpolations escaped."""
    if isinstance(value, dict):
        return {key: _inert(x) for key, x in value.items() if key != "_target_" and not _lists_targets(x)}
    if isinstance(value, list):
        return [_inert(x) for x in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
