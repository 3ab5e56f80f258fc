"""Splits a table's text into a header and columns of cells. Every dropped line is reported."""

import csv
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.data import cells
from dlcore.data.folders import suffix
from dlcore.data.notes import Notes, Unreadable, counted, some
from dlcore.data.sniffing import (
    LONGEST_LINE,
    ROWS_SEARCHED,
    filled_cells,
    parse_rows,
    sniff_delimiter,
    sniff_header,
)
from dlcore.data.table_files import PARQUET_SUFFIXES, expect_room
from dlcore.data.targets import fold_name

_HEAD_ROWS, _HEAD_CELLS, _CHARACTERS_COMPARED = 1000, 2**16, 1000
_BLOCK, _FETCHED_CELLS = 2**18, 2**18
_SPACES_OUTSIDE_QUOTES = re.compile(r'("[^"]*")|[ \t]+')
_PLAIN_NUMBER = re.compile(r" *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


class RawTable:
    """A table's unparsed cells, by column. It is valid while the DuckDB connection `db` is open.

    `expected` are names that the header is likely to have. `names` are the columns' names, `lines` is each
    row's line in the file, and `head` has the first rows.
    """

    lines: np.ndarray
    _kept: np.ndarray  # the rows of the body that have not been left out
    _columns: list[np.ndarray]

    def __init__(
        self, path: Path, text: str, db: Any, scratch: Path, expected: Collection[str], version: int
    ) -> None:
        self.path, self._db, self.notes = path, db, Notes()
        self._texts: dict[int, np.ndarray] = {}
        wanted = {fold_name(name) for name in expected if not cells.looks_numeric(name)}
        if " " in text:  # DuckDB allows no space at a line's end, and only one before a quote.
            text = re.sub(r'(?<! ) +(?=\n)|(?<! ) +(?= ")', "", text)
        self.delimiter = "," if suffix(path) in PARQUET_SUFFIXES else sniff_delimiter(text, wanted)
        if self.delimiter == " ":
            text = _SPACES_OUTSIDE_QUOTES.sub(lambda found: found[1] or "\t", text)
            text, self.delimiter = re.sub(r"(?m)^\t|\t$", "", text), "\t"
        rows = parse_rows(text, self.delimiter)
        if not (head := list(islice(rows, ROWS_SEARCHED))):
            raise Unreadable("it is empty")
        # Names such as 2021 look like data, but Parquet always has a header, and the user may have named one.
        is_named = version > 1 and _has_numeric_name(head[0][2], expected)
        is_parquet = suffix(path) in PARQUET_SUFFIXES
        top, self.has_header = (0, True) if is_named or is_parquet else sniff_header(head, wanted, version)
        self._top, last, first = head[top]
        if top:
            above = f"Left out {counted(top, 'row')} above line {self._top} of {path}, as a title."
            is_like_data = any(sum(map(cells.looks_numeric, row)) > 1 for *_, row in head[:top])
            (self.notes.warn if is_like_data else self.notes.append)(above)
        head += islice(rows, max(0, min(_HEAD_ROWS, _HEAD_CELLS // len(first)) - len(head)))
        # A separator after each row adds no column.
        width = len(first)
        while width > 1 and not any(filled_cells(row[width - 1 : width]) for *_, row in head[top:]):
            width -= 1
        self._header = [cell.strip() for cell in first[:width]]
        self.names = [
            (" ".join(cell.split()) if self.has_header else "") or f"column {index}"
            for index, cell in enumerate(self._header, 1)
        ]
        self.head = [list(map(str.strip, row)) for *_, row in head[top + self.has_header :]]
        for line, _, row in head[top:]:  # Collecting a fault for each line of a large file would be slow.
            is_short = 1 < len(row) < width and not row[0].startswith("#")
            if (is_short or filled_cells(row[width:])) and "\n" not in "".join(row):
                raise self._ragged(line, row)
        self._read_body(text, last if self.has_header else self._top - 1, scratch / "body.csv")
        if self.has_header:
            self.drop_rows(self._repeated_headers(), "a repeated header")

    def numbers(self, index: int) -> np.ndarray | None:
        """Returns a column as float64 if every cell is empty (NaN) or a plain number, and otherwise None."""
        column = self._columns[index]
        return None if column.dtype == object or np.isinf(column).any() else column

    def cells(self, index: int) -> list[str]:
        """Returns a column as text."""
        column = self._columns[index]
        if column.dtype != object:
            if index not in self._texts:  # Its neighbours come too, since a query of a wide table is slow.
                self._db.execute(f"create temp table if not exists body as from {self._source}")
                indices = range(len(self.names))[index : index + max(1, _FETCHED_CELLS // len(column))]
                found = self._fetch([f"coalesce(c{each}, '')" for each in indices], "body")
                self._texts = dict(zip(indices, found, strict=True))
            column = self._texts[index][self._kept]
        return list(map(str.strip, column))

    def blank_rows(self) -> np.ndarray:
        """Returns the rows that have separators and nothing else."""
        rows = np.arange(len(self.lines))
        for column in self._columns:
            part = column[rows]
            rows = rows[np.isnan(part) if part.dtype != object else [not cell.strip() for cell in part]]
            if not rows.size:
                break
        return rows

    def total_row(self) -> tuple[int, int, str] | None:
        """Returns the row, column and word if the last row is a summary: "Total" and then numbers, say."""
        row = np.delete(np.arange(len(self.lines)), self.blank_rows())[-1:]
        texts = [
            self.cells(index)[row[0]] if column[row[0]] == np.inf else str(column[row[0]]).strip()
            for index, column in enumerate(self._columns if row.size else ())
        ]
        filled = [index for index, text in enumerate(texts) if text not in ("", "nan")]
        if len(filled) < 2 or not _SUMMARY.fullmatch(texts[filled[0]]):
            return None
        is_total = all(cells.looks_numeric(texts[index]) for index in filled[1:])
        return (int(row[0]), filled[0], texts[filled[0]]) if is_total else None

    def drop_rows(self, rows: Any, reason: str | None) -> None:
        if len(rows):
            if reason:
                self._left_out(self.lines[rows].tolist(), reason)
            self.lines, self._kept, *self._columns = (
                np.delete(array, rows) for array in (self.lines, self._kept, *self._columns)
            )
        self._expect_rows()

    def _expect_rows(self) -> None:
        if not len(self.lines):
            raise Unreadable(f"it has no rows below its header, {some(self.names)}")

    def _ragged(self, line: int, row: list[str]) -> Unreadable:
        return Unreadable(
            f"line {line} has {counted(len(row), 'cell')}, but line {self._top} has {len(self.names)}. "
            "Give every row the same number, and put quotes round text that holds the separator"
        )

    def _left_out(self, lines: list[int], reason: str) -> None:
        self.notes.warn(f"Left out line {some(lines)} of {self.path}, as {reason}.")

    def _fetch(self, expressions: list[str], source: str) -> list[np.ndarray]:
        named = ", ".join(f"{expression} as e{index}" for index, expression in enumerate(expressions))
        return list(self._db.sql(f"select {named} from {source}").fetchnumpy().values())

    def _scan(self, file: Path, decimals: Collection[str]) -> str:
        """Returns SQL that reads the body, with the columns `decimals` as numbers and the rest as text."""
        names = [f"c{index}" for index in range(len(self.names))]
        columns = {name: "double" if name in decimals else "varchar" for name in names}
        quoted_file = str(file).replace("'", "''")
        # Threads share out the buffers. DuckDB loses rows unless one is a multiple of the longest line.
        return f"""read_csv('{quoted_file}', auto_detect = false, header = false, columns = {columns},
            delim = '{self.delimiter}', quote = '"', escape = '"', new_line = '\\n', store_rejects = true,
            max_line_size = {LONGEST_LINE}, buffer_size = {2 * LONGEST_LINE})"""

    def _read_body(self, text: str, skipped: int, file: Path) -> None:
        """Reads all below the first `skipped` lines. Columns that begin with numbers never become text."""
        start, width, line_count = 0, len(self.names), 0
        text += "\n" * (not text.endswith("\n"))
        for _ in range(skipped):
            start = text.index("\n", start) + 1
        with open(file, "wb") as copy:
            for begin in range(start, len(text), _BLOCK):  # A block stays in the processor's cache.
                copy.write(block := text[begin : begin + _BLOCK].encode())
                line_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        expect_room(line_count, width)
        rows = [row for row in self.head[:ROWS_SEARCHED] if len(row) >= width]
        samples = {f"c{index}": [row[index] for row in rows] for index in range(width)}
        has_underscores = text.find("_", start) >= 0
        expressions = {name: _expression(name, sample, has_underscores) for name, sample in samples.items()}
        self._source = self._scan(file, ())
        # Decimals are parsed fastest during the scan. One word among them then costs a second scan.
        decimals = {name for name, sample in samples.items() if _are_decimals(sample) and not has_underscores}
        parsed = expressions | {name: f"coalesce({name}, 'nan'::double)" for name in decimals}
        self._columns = self._fetch(list(parsed.values()), self._scan(file, decimals))
        if self._db.execute("delete from reject_errors where error_type = 'CAST'").fetchone()[0]:
            self._db.execute("delete from reject_errors")
            self._columns = self._fetch(list(expressions.values()), self._source)
        self._kept = np.arange(len(self._columns[0]))
        is_regular = len(self._kept) == line_count
        self.lines = (
            skipped + 1 + (self._kept if is_regular else self._irregular_lines(text[start:], skipped))
        )
        if width == 1:  # Here an empty line is an empty cell, but not at the end of the file.
            self.drop_rows(self._kept[self.lines > text.rstrip().count("\n") + 1], None)
        self._expect_rows()

    def _irregular_lines(self, body: str, skipped: int) -> np.ndarray:
        """Returns each row's line in a body with empty lines, multi-line cells, comments or errors."""
        lines, width = body.split("\n")[:-1], len(self.names)
        if max(map(len, lines)) > LONGEST_LINE:
            raise Unreadable(f"a line is longer than the limit of {LONGEST_LINE:,} characters")
        query = "select csv_line, bool_or(error_type not in ('MISSING COLUMNS', 'TOO MANY COLUMNS')) "
        found = self._db.execute(query + "from reject_errors group by csv_line").fetchall()
        rejected = {
            text.strip("\n").partition("\n")[0][:_CHARACTERS_COMPARED]: is_quote for text, is_quote in found
        }
        odd = (
            [n for n, line in enumerate(lines) if line[:_CHARACTERS_COMPARED] in rejected] if rejected else []
        )
        starts = np.setdiff1d([n for n, line in enumerate(lines) if line or width == 1], odd).astype(int)
        comments = []
        for n in odd:
            if rejected[lines[n][:_CHARACTERS_COMPARED]]:
                raise Unreadable(f"a quoted cell that starts on line {skipped + n + 1} does not end properly")
            row = next(csv.reader([lines[n]], delimiter=self.delimiter))
            is_footnote = len(row) == 1 and (not starts.size or n > starts[-1])
            if is_footnote or (len(row) < width and lines[n].lstrip('"').startswith("#")):
                comments.append(skipped + n + 1)
            elif filled_cells(row):
                raise self._ragged(skipped + n + 1, row)
        if comments:
            self._left_out(comments, "a remark")
        spans = np.ones(len(self._kept), int)
        if len(starts) > len(spans) > 0:
            row_text = f"concat_ws(',', {', '.join(f'c{index}' for index in range(width))})"
            line_end = r"\n" if width == 1 else r"\n+"
            spans += self._fetch([f"len(regexp_extract_all({row_text}, '{line_end}'))"], self._source)[0]
        if spans.sum() != len(starts):
            raise Unreadable(f"its {len(starts):,} lines make only {len(spans):,} rows: check its quotes")
        return starts[np.cumsum(spans) - spans]

    def _repeated_headers(self) -> np.ndarray:
        rows = np.arange(len(self.lines))
        for index, name in enumerate(self._header):
            if not rows.size or (name and not cells.looks_numeric(name) and self.numbers(index) is not None):
                return rows[:0]
            if name:
                rows = rows[np.array(self.cells(index), object)[rows] == name]
        return rows


def _has_numeric_name(row: list[str], expected: Collection[str]) -> bool:
    """Whether `row` has an expected name that is a number too large to be a column's position."""
    return any(name.isdecimal() and int(name[:9]) > len(row) and name in row for name in expected)


def _are_decimals(sample: list[str]) -> bool:
    return any("." in cell for cell in sample) and all(map(_PLAIN_NUMBER.fullmatch, filter(None, sample)))


def _expression(column: str, sample: list[str], has_underscores: bool) -> str:
    """Returns SQL that reads a column as numbers if its first cells are, and otherwise as text.

    Infinity marks a cell that needs a closer look: no number at all, a code such as 007, or 1_2.
    """
    if not all(cell in cells.NO_TEXT or _PLAIN_NUMBER.fullmatch(cell) for cell in sample):
        return f"coalesce({column}, '')"
    gap = f"if({column} is null or {column} in ('NA', 'N/A', '?'), 'nan'::double, 'inf'::double)"
    number = f"coalesce(try_cast({column} as double), {gap})"
    doubts = [f"contains({column}, '_')"] if has_underscores else []
    if not any("." in cell for cell in sample):
        doubts.append(f"{column} >= '00' and {column} < '0:'")
    return f"if({' or '.join(doubts)}, 'inf'::double, {number})" if doubts else number
