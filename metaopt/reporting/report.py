"""A report over runs and sweeps: one self-contained page, and its tables as Markdown, LaTeX and CSV."""

from base64 import b64encode
from html import escape
from itertools import starmap
from pathlib import Path

import yaml

from metaopt.errors import UserError
from metaopt.files import write_text
from metaopt.reporting.cells import Estimate, Row, Table, text
from metaopt.reporting.formats import (
    picture_to_latex,
    picture_to_markdown,
    to_csv,
    to_html,
    to_latex,
    to_markdown,
)
from metaopt.reporting.runs import Run, is_sweep, read_run, read_sweep
from metaopt.reporting.sweeps import sweep_table
from metaopt.reporting.tables import scores_table

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>metaopt report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2024; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5d9de; font-size: 1.25rem }
h2, dd, summary, .note { overflow-wrap: anywhere }
.wide, pre { overflow-x: auto }
table { border-collapse: collapse; margin: .75rem 0; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .65rem; text-align: left; border-bottom: 1px solid #e6e8eb }
th { border-bottom: 2px solid #1c2024; vertical-align: bottom }
.figure { text-align: right }
td { white-space: nowrap }
.note, dt { color: #59626b; margin: .15rem 0 }
img { max-width: 100%; margin-top: 1rem; vertical-align: top }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem; align-items: baseline }
dd { margin: 0 }
details { margin: .4rem 0 }
details > :not(summary) { margin-left: 1rem; max-width: calc(100% - 1rem) }
summary { cursor: pointer }
pre { background: #f5f6f8; padding: .75rem }
</style>
<h1>metaopt report</h1>
"""


def write_report(folders: list[Path], out: Path | None = None) -> list[Path]:
    """Writes into `out`, or else the first folder. Reads everything before it writes anything, and changes no run."""
    from metaopt.reporting.plots import render  # matplotlib is slow to import.

    if not folders:
        raise UserError("There is nothing to report. Name the folder of at least one run or sweep: metaopt report RUN")
    tables, sections = [], []
    for folder in dict.fromkeys(folders):
        if is_sweep(folder):
            arguments, jobs = read_sweep(folder)
            summary = sweep_table(arguments, jobs, str(folder))
            tables += [summary, *(_scores(job) for job in jobs if job.scores)]
            body = _facts({"arguments": " ".join(arguments)}) + to_html(summary)
            for job in jobs:
                body += _fold(f"Job {job.folder.relative_to(folder)}: {job.status}", _run(job, render(job.folder)))
        else:
            run = read_run(folder)
            tables.append(_scores(run))
            body = _run(run, render(folder))
        sections.append(_heading(folder) + body)
    return _write(out or folders[0], "".join(sections), tables, {})


def write_summary(folder: Path, title: str, tables: list[Table], figures: dict[str, str], runs: dict[str, Run]) -> None:
    """Writes the tables over a folder of named runs. `figures` gives each title a picture's path in it."""
    drawn = {name: path for name, path in figures.items() if (folder / path).is_file()}
    page = f"<p>{escape(text(title))}</p>\n" + "".join(_heading(table.title) + to_html(table) for table in tables)
    for name, path in figures.items():
        page += _heading(name) + (_image(path, (folder / path).read_bytes()) if name in drawn else "<p>Not run.</p>\n")
    page += _heading("Each run") + "".join(_fold(f"{name}: {run.status}", _run(run, {})) for name, run in runs.items())
    print(*_write(folder, page, tables, drawn), sep="\n")


def _write(out: Path, page: str, tables: list[Table], figures: dict[str, str]) -> list[Path]:
    markdown = [*map(to_markdown, tables), *starmap(picture_to_markdown, figures.items())]
    latex = [*map(to_latex, tables), *starmap(picture_to_latex, figures.items())]
    contents = {
        out / "report.html": f"{HEAD}{page}</html>\n",
        out / "report.md": "\n".join(markdown),
        out / "report.tex": f"% Needs \\usepackage{{booktabs{',graphicx' * bool(figures)}}}.\n" + "\n".join(latex),
        out / "report.csv": to_csv(tables),
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {out}: {error.strerror}. Choose another.") from error
    for path, content in contents.items():
        write_text(path, content)
    return list(contents)


def _scores(run: Run) -> Table:
    """The scores with the run's outcome, for the formats that hold only tables."""
    table = scores_table(run.scores, str(run.folder))
    if not table.rows:
        return Table([_outcome(run)], table.title)
    return Table(table.rows, table.title, table.facts | {"status": run.status}, table.notes)


def _outcome(run: Run) -> Row:
    result, validation = run.result, run.result.get("validation")
    return {
        "status": run.status,
        "error": result.get("error"),
        "meta-updates": result.get("updates") or None,
        "training seconds": result.get("train_seconds") or None,
        "validation": None if validation is None else Estimate(validation),
    }


def _heading(title: object) -> str:
    return f"<h2>{escape(text(title))}</h2>\n"


def _image(name: str, content: bytes) -> str:
    return f'<img alt="{name}" src="data:image/{Path(name).suffix[1:]};base64,{b64encode(content).decode()}">\n'


def _run(run: Run, images: dict[str, bytes]) -> str:
    pictures = "".join(starmap(_image, images.items()))
    config = f"<pre>{escape(yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True))}</pre>"
    provenance = _facts(run.result.get("provenance", {}) | {"seed": run.config.get("seed")})
    scores = to_html(scores_table(run.scores))
    return _facts(_outcome(run)) + scores + f"<div>{pictures}</div>" + provenance + _fold("Resolved config", config)


def _facts(facts: dict) -> str:
    def line(value: object) -> str:
        return text(", ".join(f"{key} {item}" for key, item in value.items()) if isinstance(value, dict) else value)

    items = (f"<dt>{escape(text(k))}</dt><dd>{escape(line(v))}</dd>" for k, v in facts.items() if v is not None)
    return f"<dl>{''.join(items)}</dl>\n"


def _fold(summary: str, body: str) -> str:
    return f"<details><summary>{escape(text(summary))}</summary>\n{body}</details>\n"
