"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dlcore.atomic import write_atomically
from dlcore.text import printable

# A spreadsheet that splits at semicolons sees a new cell after each.
_FORMULA_START = re.compile(r"(^|;)(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def _cell(value: Any) -> Any:
    """An apostrophe in front makes a spreadsheet show text that it would otherwise run."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return _FORMULA_START.sub(r"\1'", printable(value))


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    content = text.getvalue()
    # Excel takes a file for UTF-8 only by its byte-order mark, which other readers trip over.
    write_atomically(path, content.encode("utf-8" if content.isascii() else "utf-8-sig"))
