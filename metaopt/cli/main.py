"""The `metaopt` command."""

import atexit
import gc
import logging
import os
import sys
from pathlib import Path

from metaopt.cli.usage import usage
from metaopt.errors import UserError

COMMANDS = "train", "evaluate", "compare", "probe", "reproduce", "report"
INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
        atexit.register(gc.freeze)  # The last collection would take a second over what torch has imported.
        os.environ.pop("MPLBACKEND", None)  # Pictures need none, and a notebook's may not be installed here.
    if not arguments or {"-h", "--help"} & set(arguments) or arguments == ["help"]:
        print(usage())
        return 0
    _show_notices()
    command, *rest = arguments
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command '{command}'. Begin with one of: {', '.join(COMMANDS)}.")
        return _report(rest) if command == "report" else _run(command, rest)
    except UserError as error:
        print(f"metaopt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(f"metaopt: Interrupted. {interrupt}", file=sys.stderr)
        return INTERRUPTED


def _show_notices() -> None:
    logger = logging.getLogger("metaopt")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)


def _run(command: str, arguments: list[str]) -> int:
    """Each command imports only what it needs."""
    from metaopt.cli.composing import CommandLine, prepare
    from metaopt.cli.launch import launch

    prepare()
    line = CommandLine.parse(command, arguments)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and (command == "reproduce" or line.multirun or "suite" in line.given):
        raise UserError("torchrun's processes share one run. To spread many runs, use a launcher: hydra/launcher=...")
    if command == "reproduce":
        from metaopt.cli.reproduce import reproduce

        return reproduce(line)
    if command == "compare" and "suite" in line.given:
        from metaopt.cli.suite import compare_on_suite

        return compare_on_suite(line)
    return launch(command, arguments)


def _report(arguments: list[str]) -> int:
    from metaopt.reporting.report import write_report

    if flags := [argument for argument in arguments if argument.startswith("-")]:
        raise UserError(f"There is no flag '{flags[0]}'. Name runs' folders, and where to write as out=FOLDER.")
    folders = [Path(argument).expanduser() for argument in arguments if not argument.startswith("out=")]
    out = [Path(argument.removeprefix("out=")).expanduser() for argument in arguments if argument.startswith("out=")]
    print(*write_report(folders, out[-1] if out else None), sep="\n")
    return 0
