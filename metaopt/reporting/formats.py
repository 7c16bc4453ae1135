"""Renders a table for the terminal, Markdown, LaTeX, HTML and CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable
from html import escape

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from metaopt.reporting.cells import Table, text

WIDEST = 26  # Longer text folds; no figure is this long.
GUTTER = 2
LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # After \\ these would be read as its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
)


def print_table(table: Table) -> None:
    """Columns that do not fit the terminal go on in a block below, so no figure is cut."""
    console = Console()
    names, columns = table.columns, list(zip(*table.grid(), strict=True))
    widths = [min(WIDEST, max(map(cell_len, [*header.split(), *cells]))) for header, *cells in columns]
    blocks = [[0]]
    for index in range(1, len(columns)):
        if len(blocks[-1]) > 1 and sum(widths[i] + GUTTER for i in [*blocks[-1], index]) > console.width + GUTTER:
            blocks.append([0])
        blocks[-1].append(index)
    if table.title:
        console.print(Text(text(table.title), style="bold"), soft_wrap=True)
    for block in blocks if columns else []:
        shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for i in block:
            header, numeric = Text(columns[i][0]), table.is_numeric(names[i])
            shown.add_column(header, width=widths[i], justify="right" if numeric else "left", overflow="fold")
        for cells in list(zip(*(columns[i] for i in block), strict=True))[1:]:
            shown.add_row(*map(Text, cells))
        console.print(shown, "")
    for line in table.caption:
        console.print(Text(line))


def print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        print_table(table)
        print()


def to_markdown(table: Table) -> str:
    header, *rows = ([_markdown(cell) for cell in row] for row in table.grid())
    rule = ["---:" if table.is_numeric(name) else "---" for name in table.columns]
    body = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)) if rows else ""
    parts = [f"## {_markdown(text(table.title))}", body, *map(_markdown, table.caption)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown(line: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", line)


def to_latex(table: Table) -> str:
    """Needs the booktabs package."""
    header, *rows = (" & ".join(cell.translate(LATEX) for cell in row) + r" \\" for row in table.grid())
    alignment = "".join("r" if table.is_numeric(name) else "l" for name in table.columns)
    caption = " ".join(line.removesuffix(".") + "." for line in (text(table.title), *table.caption) if line)
    body = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption.translate(LATEX)}}}"]
    return "\n".join([*lines, *([*body, r"\end{tabular}"] if rows else []), r"\end{table}", ""])


def picture_to_markdown(title: str, path: str) -> str:
    return f"## {_markdown(text(title))}\n\n![]({path})\n"


def picture_to_latex(title: str, path: str) -> str:
    """Needs the graphicx package."""
    lines = [rf"\includegraphics[width=\linewidth]{{{path}}}", rf"\caption{{{text(title).translate(LATEX)}}}"]
    return "\n".join([r"\begin{figure}", r"\centering", *lines, r"\end{figure}", ""])


def to_html(table: Table) -> str:
    kinds = [' class="figure"' if table.is_numeric(name) else "" for name in table.columns]

    def line(tag: str, cells: list[str]) -> str:
        inside = "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{inside}</tr>\n"

    header, *rows = table.grid()
    body = f"<thead>{line('th', header)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody>"
    caption = "".join(f'<p class="note">{escape(note)}</p>\n' for note in table.caption)
    return (f'<div class="wide"><table>{body}</table></div>\n' if rows else "") + caption


def to_csv(tables: list[Table]) -> str:
    """One sheet, whose first column says which table a row is from."""
    records = [{"source": table.title} | record for table in tables for record in table.records()]
    columns = list(dict.fromkeys(["source", *(name for record in records for name in record)]))
    sheet = io.StringIO()
    rows: list[list] = [columns, *([record.get(name) for name in columns] for record in records)]
    csv.writer(sheet, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return sheet.getvalue()


def _inert(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    line = text(cell)
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line
