"""Draws a run's pictures. A helper process imports matplotlib while the command is still importing torch."""

import contextlib
import gc
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

_waiting: list[Popen[str]] = []


@contextlib.contextmanager
def helper() -> Iterator[None]:
    """It serves the first `draw`, and ends with this process at the latest."""
    line, environment = [sys.executable, "-P", "-m", __name__], os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with Popen(line, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment, text=True) as process:
        _waiting.append(process)
        try:
            yield
        finally:
            _waiting.clear()
            process.kill()


def draw(folder: Path) -> list[Path]:
    """What the helper fails at is done again here, so that an error has its proper message."""
    if _waiting:
        process = _waiting.pop()
        names, _ = process.communicate(json.dumps(str(folder.absolute())) + "\n")
        if process.returncode == 0:
            return [folder / name for name in names.split()]
    from metaopt.reporting import plots

    return plots.draw(folder)


if __name__ == "__main__":
    from metaopt.reporting import plots

    plots.rehearse()
    gc.freeze()
    print(*(path.name for path in plots.draw(Path(json.loads(input())))))
