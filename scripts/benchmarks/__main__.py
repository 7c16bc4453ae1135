"""Times metaopt beside its fastest peers, and writes one Markdown table. It runs on Linux."""

import argparse
import sys
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path

import commands
import few_shot
import hand_designed
import learned
import torch
import torch._dynamo  # torch.optim needs it, and every peer would import it anew.
from racing import Measured, Race

RACES = [*learned.races(), *few_shot.races(), *hand_designed.races(), *commands.races()]
HEADER = """| Case | Size | metaopt | Peers | Speed-up | Target | Peak GB, metaopt | Peak GB, fastest peer |
| --- | --- | ---: | --- | ---: | --- | ---: | ---: |"""


def chosen(patterns: list[str]) -> list[Race]:
    def fits(race: Race, pattern: str) -> bool:
        return fnmatchcase(race.name, pattern) or fnmatchcase(race.name, f"{pattern}/*")

    for pattern in patterns:
        if not any(fits(race, pattern) for race in RACES):
            sys.exit(f"No case is called {pattern}. --list names them.")
    if not patterns:
        return [race for race in RACES if not fits(race, "long")]
    return [race for race in RACES if any(fits(race, pattern) for pattern in patterns)]


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 10 else f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def cells(race: Race, peers: dict[str, Measured], ours: Measured) -> list[str]:
    fastest = min(peers.values(), key=lambda peer: peer.seconds, default=Measured(0))
    ratio = fastest.seconds / ours.seconds
    return [
        duration(ours.seconds),
        "; ".join(f"{name} {duration(peer.seconds)}" for name, peer in peers.items()),
        f"{ratio:.2f}x" if peers else "",
        f"{race.target.text}: {'met' if race.target.met(ours, ratio) else '**missed**'}" if race.target else "",
        *(f"{x.gigabytes:.2f}" if x.gigabytes else "" for x in (ours, fastest)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python scripts/benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="such as lstm, lstm/mnist/usual or '*/usual'; all but long by default")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, help="a file to write the table to as well")
    parser.add_argument("--list", action="store_true", help="name the cases")
    options, failures = parser.parse_args(), 0
    if options.list:
        print(*(f"{race.name:28} {race.size}" for race in chosen(options.cases or ["*"])), sep="\n")
        return 0
    races = chosen(options.cases)
    with options.out.open("w", buffering=1) if options.out else nullcontext() as file:

        def write(line: str) -> None:
            for stream in filter(None, (sys.stdout, file)):
                print(line, file=stream, flush=True)

        cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        write(f"torch {torch.__version__} on {options.device} ({cpu})\n\n{HEADER}")
        for race in races:
            try:
                figures = cells(race, *race.run(options.device))
            except (EOFError, ConnectionError):  # The contestant has printed why.
                figures, failures = ["**failed**", *[""] * 5], failures + 1
            write(f"| `{race.name}` | {race.size} | {' | '.join(figures)} |")
    return int(failures > 0)


sys.exit(main())
