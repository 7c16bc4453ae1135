"""The table that every output format renders, and how its cells read."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Estimate:
    """A figure with the half-width of its 95% interval. A share reads as a percentage, and no value as diverged."""

    value: float | None
    ci95: float | None = None
    share: bool = False
    signed: bool = False

    def __str__(self) -> str:
        if self.value is None or not math.isfinite(self.value):
            return "diverged"
        figures = [(self.value, 4)]
        if self.ci95 is not None and math.isfinite(self.ci95):
            figures.append((self.ci95, 2))
        written = " ± ".join(f"{100 * x:.2f}" if self.share else _significant(x, digits) for x, digits in figures)
        return ("+" if self.signed and self.value > 0 else "") + written + ("%" if self.share else "")


Cell = Estimate | str | float | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class Table:
    """The first column names the rows. `facts` hold for every row, and are stated once."""

    rows: list[Row]
    title: str = ""
    facts: Row = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        """Those that apply to any row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    @property
    def caption(self) -> list[str]:
        facts = "; ".join(f"{name}: {text(cell)}" for name, cell in self.facts.items())
        return [text(line) for line in (facts, *self.notes) if line]

    def is_numeric(self, column: str) -> bool:
        return not any(isinstance(row.get(column), str) for row in self.rows)

    def grid(self) -> list[list[str]]:
        """The header and the rows, as text."""
        columns = self.columns
        return [[text(name) for name in columns], *([text(row.get(name)) for name in columns] for row in self.rows)]

    def records(self) -> list[dict[str, str | float | None]]:
        """The rows for machines: full precision, each interval in a column of its own, the facts in every row."""
        columns, records = self.columns, []
        for row in self.rows:
            record: dict[str, str | float | None] = {}
            for name, cell in ({name: row.get(name) for name in columns} | self.facts).items():
                record[name] = cell.value if isinstance(cell, Estimate) else cell
                if isinstance(cell, Estimate) and cell.ci95 is not None:
                    record[f"{name} ci95"] = cell.ci95
            records.append(record)
        return records


def text(cell: object) -> str:
    """One printable line."""
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e3 <= abs(cell) < 1e6 else f"{cell:.4g}"
    return "".join(character if character.isprintable() else " " for character in str(cell))


def _significant(value: float, digits: int) -> str:
    if value == 0 or 10 ** (digits - 1) <= abs(value) < 1e6:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".removesuffix(".")
