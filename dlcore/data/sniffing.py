"""Finds the delimiter and the header of a table's text, from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from dlcore.data import cells
from dlcore.data.notes import Unreadable
from dlcore.data.targets import fold_name

MAX_COLUMNS, LONGEST_LINE, ROWS_SEARCHED = 2**15, 2**22, 100
_DELIMITERS = "\t;|, "  # The first wins a tie: in "1,5;2,5" the commas are decimal.

type Row = tuple[int, int, list[str]]  # its first line, its last line, and its cells


def _lines(text: str) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), 1):
        if len(line[0]) > LONGEST_LINE:
            raise Unreadable(f"line {number} is longer than the limit of {LONGEST_LINE:,} characters")
        yield line[0]


def parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not empty, up to the first whose quotes are malformed."""
    reader, start = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True), 1
    with suppress(csv.Error):  # Reading the body names the line.
        for row in reader:
            if len(row) > MAX_COLUMNS:
                raise Unreadable(f"it has more columns than the limit of {MAX_COLUMNS:,}")
            if any(map(str.strip, row)):
                yield start, reader.line_num, row
            start = reader.line_num + 1


def filled_cells(row: list[str]) -> list[int]:
    return [index for index, cell in enumerate(row) if cell.strip()]


def sniff_delimiter(text: str, wanted: set[str]) -> str:
    """Picks the delimiter that matches most `wanted` column names, then that with the steadiest row width."""

    def score(delimiter: str) -> tuple[int, bool, int]:
        rows = [row for *_, row in islice(parse_rows(text, delimiter), ROWS_SEARCHED)]
        found = [(len(wanted.intersection(map(fold_name, row))), len(row)) for row in rows[:20]]
        named, width = max(found, key=lambda pair: pair[0], default=(0, 0))
        counts = Counter(len(row) for row in rows if (len(row) == width if named else len(row) > 1))
        agreeing = max(counts.values(), default=0)
        return named, delimiter != " " and 2 * agreeing > len(rows), agreeing

    return max((mark for mark in _DELIMITERS if mark == "\t" or mark in text), key=score)


def sniff_header(head: list[Row], wanted: set[str], version: int) -> tuple[int, bool]:
    """Returns the table's first row below any title, and whether that row is a header."""
    rows = [[cell.strip() for cell in row] for *_, row in head]
    counts = [len(filled_cells(row)) for row in rows]
    usual = max(Counter(counts).items(), key=lambda item: (item[0] > 1, item[1], item[0]))[0]
    is_wide = [count > usual // 2 for count in counts]
    named = [len(wanted.intersection(map(fold_name, row))) for row in rows] if wanted else []
    if any(named):
        top = max(range(len(rows)), key=lambda row: (named[row] * is_wide[row], named[row]))
        return top, version < 2 or named[top] > 1 or 2 * _recurring(rows[top:]) <= len(rows[top])
    width = Counter(map(len, rows)).most_common(1)[0][0]
    for top, row in enumerate(rows):
        is_data = any(map(cells.looks_numeric, row)) and len(row) >= width
        if is_wide[top] or is_data:
            if version > 1 and not any(cells.looks_numeric(cell) for r in rows[top : top + 2] for cell in r):
                # All is text. The model was trained without a header, or the "names" are among the values.
                is_numbered = bool(wanted) and all(re.fullmatch(r"column\d+", name) for name in wanted)
                is_data = is_numbered or bool(_recurring(rows[top:]))
            is_count = len(row) > 2 and row == [str(index) for index in range(len(row))]
            return top, is_count or not is_data
    return 0, True


def _recurring(rows: list[list[str]]) -> int:
    """Counts the cells of the first row that recur in their column, other than in a repeated header."""
    first, *rest = rows
    others = [row for row in rest if row != first]
    if len(rest) - len(others) > max(2, len(rest) // 10):
        return len(first)
    return sum(
        any(row[index : index + 1] == [first[index]] for row in others) for index in filled_cells(first)
    )
