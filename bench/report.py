"""Tables of results, as Markdown."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    """A number, which JSON keeps whole, and the format that a table shows it in."""

    value: float
    format: str

    def __str__(self) -> str:
        return self.format.format(self.value)


type Row = dict[str, str | Figure]


def verdict(target: str, is_met: bool) -> Row:
    return {"Target": target, "Met": "yes" if is_met else "**no**"}


@dataclass
class Table:
    title: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns)] if columns else []
        lines += [[str(row.get(column, "")) for column in columns] for row in self.rows]
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return "\n\n".join(part for part in (f"## {self.title}", grid, *self.notes) if part) + "\n"
