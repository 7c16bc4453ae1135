"""Reading a command line with Hydra, and saying plainly what is wrong with it."""

import argparse
import difflib
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from metaopt.cli.usage import GROUPS
from metaopt.errors import UserError
from metaopt.reporting.keys import flattened, key_in

HAND_DESIGNED = (
    *("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "radam"),
    *("swats", "local_swats", "newton", "lion", "muon", "schedule_free"),
)
CHOICES = (*GROUPS, "meta_optimizer")
_MULTIRUN = "-m", "--multirun"
_VALUED_FLAGS = "--cfg", "-c", "--package", "-p", "--config-dir", "-cd", "--config-name", "-cn", "--info", "-i"
_FLAGS = (*_MULTIRUN, *_VALUED_FLAGS, "--resolve", "--hydra-help")
_MAY_IMPORT = re.compile(r"_target_|^\W*imports\b|\$|\\|^~|\bhydra[./@=]|(optimizers|baselines)\b.*\.", re.DOTALL)
_HARMLESS = re.compile(r"hydra(/launcher|/sweeper|\.mode)=\w+|hydra\.(launcher|sweeper)\.\w+=-?\d+")
_PATHS = (
    *("data_dir", "run_dir", "resume", "init_from", "checkpoint", "pretraining.checkpoint"),
    *("task.root", "task.path", "paper", "suite"),
)
_ENGINES = {
    "joblib": "joblib",
    "optuna": "optuna",
    "ray": "ray",
    "submitit_local": "submitit",
    "submitit_slurm": "submitit",
}


def prepare() -> None:
    """Registers what the shipped configs use."""
    OmegaConf.register_new_resolver("unless", lambda other, value: value if other is None else None, replace=True)
    OmegaConf.register_new_resolver("if", lambda test, yes, no: yes if test else no, replace=True)
    for name in HAND_DESIGNED:
        ConfigStore.instance().store(name, {"defaults": [f"/optimizer/{name}@_here_"]}, group="meta_optimizer")
    ConfigStore.instance().store("none", {}, group="stored", package="_global_")


@dataclass(frozen=True)
class CommandLine:
    command: str
    typed: list[str]
    flags: list[str]
    overrides: list[str]

    @classmethod
    def parse(cls, command: str, arguments: list[str]) -> "CommandLine":
        """Hydra wants its overrides in one piece, so flags are moved in front of them."""
        flags, overrides = list[str](), list[str]()
        for before, argument in zip(["", *arguments], arguments, strict=False):
            valued = before in _VALUED_FLAGS and "=" not in argument
            (flags if argument.startswith("-") or valued else overrides).append(argument)
            if argument.startswith("-") and key_in(argument) not in _FLAGS:
                raise UserError(f"There is no flag '{argument}'. Write settings as key=value, or see metaopt --help.")
            if argument in (f"{group}=null" for group in CHOICES):
                raise UserError(f"{argument} chooses nothing. Leave it out, or name one that metaopt --help lists.")
        return cls(command, arguments, flags, [_quoted_if_path(override) for override in overrides])

    @property
    def arguments(self) -> list[str]:
        return [*self.overrides, *self.flags]

    @property
    def multirun(self) -> bool:
        return bool({*_MULTIRUN} & {*self.flags}) or self.get("hydra.mode") == "MULTIRUN"

    @property
    def other_flags(self) -> list[str]:
        return [flag for flag in self.flags if flag not in _MULTIRUN]

    @property
    def never_stored(self) -> list[str]:
        """The arguments that could make Hydra import something. They count only when they are typed."""
        return [*(x for x in self.overrides if _MAY_IMPORT.search(x) and not _HARMLESS.fullmatch(x)), *self.other_flags]

    def to_resume(self, folder: Path) -> str:
        line = self.parse(self.command, self.typed).without("resume", "run_dir")
        return "Go on with: " + shlex.join(["metaopt", self.command, f"resume={folder}", *line.never_stored])

    def parsed(self) -> list[Override]:
        try:
            return [_parsed(override) for override in self.overrides]
        except OverrideParseException as error:
            raise UserError(
                f"Cannot read '{error.override}'. Write key=value, and quote a value with spaces or brackets: "
                "\"key='a b'\"."
            ) from error

    def get(self, key: str) -> Any:
        """The last value given for the key; None if there is none, or if it is swept."""
        values = [x.value() for x in self.parsed() if x.key_or_group == key and not x.is_sweep_override()]
        return getattr(values[-1], "text", values[-1]) if values else None

    def sweeps(self, key: str) -> bool:
        return any(x.key_or_group == key and x.is_sweep_override() for x in self.parsed())

    @property
    def choices(self) -> dict[str, str]:
        """The file that is named for each group. A dict given under a group's name only sets keys."""
        named = (x for x in self.parsed() if x.key_or_group in CHOICES and not x.is_sweep_override())
        return {x.key_or_group: name for x in named if isinstance(name := getattr(x.value(), "text", x.value()), str)}

    def get_list(self, key: str) -> list[str] | None:
        """One value stands for a list of one."""
        given = self.get(key)
        return None if given is None else [str(x) for x in (given if isinstance(given, list) else [given])]

    @property
    def given(self) -> set[str]:
        return {override.key_or_group for override in self.parsed()}

    def folder(self, default: Path) -> Path:
        resume = self.get("resume")
        return Path(resume if isinstance(resume, str) else str(self.get("run_dir") or default)).expanduser()

    def plus(self, before: list[str], after: list[str]) -> "CommandLine":
        return replace(self, overrides=[*before, *self.overrides, *after])

    def without(self, *keys: str) -> "CommandLine":
        return replace(self, overrides=[x for x in self.overrides if key_in(x) not in keys])

    @property
    def config_dir(self) -> str | None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config-dir", "-cd")
        return parser.parse_known_args(self.flags)[0].config_dir

    def skeleton(self) -> dict[str, Any]:
        """The unresolved config that its choices of groups give."""
        return self.composed([f"{group}={name}" for group, name in self.choices.items()])

    def composed(self, overrides: list[str]) -> dict[str, Any]:
        path = [f"hydra.searchpath=[{quoted('file://' + self.config_dir)}]"] if self.config_dir else []
        with hydra.initialize_config_module("metaopt_configs", version_base="1.3"):
            config: Any = OmegaConf.to_container(hydra.compose("config", [*overrides, *path]))
        return config


@cache
def _parsed(override: str) -> Override:
    return OverridesParser.create().parse_overrides([override])[0]


def quoted(text: object) -> str:
    """As one string of Hydra's override grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), str(text)) + "'"


def _quoted_if_path(override: str) -> str:
    """A path comes from the shell as it is, though spaces, '=', '~' or accents mean something else to Hydra."""
    key, _, value = override.partition("=")
    literal = key in _PATHS and value not in ("", "null", "true", "false") and not re.search(r"""^['"]|,|\$\{""", value)
    return f"{key}={quoted(value)}" if literal else override


@contextmanager
def explained(line: CommandLine) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if group.startswith("hydra/") and (extra := _ENGINES.get(name)):
            raise UserError(
                f"{extra} is not installed. In metaopt's checkout, run: pip install -e '.[{extra}]'"
            ) from error
        known = [option for option in error.options or () if option[0] != "_"]
        remedy = "For a config of your own, add its folder with --config-dir."
        raise UserError(f"{unknown(group or 'config', name, known)} {remedy}") from error
    except yaml.YAMLError as error:
        raise UserError(f"A config is not valid YAML: {' '.join(str(error).split())}. Correct that line.") from error
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no default. Set it: {error.full_key}=...") from error
    except (HydraException, OmegaConfBaseException) as error:
        if missing := re.match(r"Could not override '([^']+)'", str(error)):
            key, group = missing[1], missing[1].partition(".")[0]
            if group in line.given and group in CHOICES and line.get(group) is None:
                raise UserError(
                    f"There is no key '{key}' in the default {group}, which Hydra checks before it sweeps. "
                    f"If each swept {group} has it, write ++{key}=..."
                ) from error
            raise UserError(_unknown_key(key, _config_in(error) or line.skeleton())) from error
        if "Ambiguous value" in str(error):
            raise UserError(
                f"{str(error).splitlines()[0]}. Add -m to sweep over it, or write a list: [a,b]."
            ) from error
        raise UserError(". ".join(part.strip().rstrip(".") for part in str(error).splitlines()[:2]) + ".") from error


def unknown(kind: str, name: str, known: list[str]) -> str:
    cause = f"There is no {kind} '{name}'." if name else f"No {kind} is named."
    return f"{cause} {guess(name, known)}Choose from: {', '.join(known)}." if known else cause


def _config_in(error: Exception) -> Any:
    """The config that an override did not fit, which spares composing it again."""
    node = getattr(error.__cause__, "parent_node", None)
    root = None if node is None else OmegaConf.to_container(node._get_root())
    return {key: x for key, x in root.items() if key != "hydra"} if isinstance(root, dict) else None


def _unknown_key(key: str, config: dict[str, Any]) -> str:
    if key.startswith("hydra."):
        return f"There is no key '{key}' in this config. Add --cfg hydra to list Hydra's keys."
    known, section = list(flattened(config)), key.rpartition(".")[0]
    if any(f"{name}.".startswith(f"{key}.") for name in known):
        return f"{key}={{...}} has a key that {key} lacks. To add it, write ++{key}={{...}}."
    near = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    remedy = f"{section} has: {', '.join(near)}." if section and near else "Add --cfg job to list the keys."
    return f"There is no key '{key}' in this config. {guess(key, [*known, *CHOICES])}{remedy}"


def guess(word: str, known: list[str]) -> str:
    return "".join(f"Did you mean '{match}'? " for match in difflib.get_close_matches(word, known, 1, 0.7))
