"""A text table as a grid of cells under a header. No line is dropped or repaired without a word."""

import csv
import gzip
import io
import re
import tempfile
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.data.cells import looks_numeric
from dlcore.data.notes import Notes, counted, some
from dlcore.data.targets import loosely
from dlcore.errors import FileError

MOST_COLUMNS, LONGEST_LINE, MOST_CHARACTERS = 2**15, 2**22, 2**32
BETWEEN_CELLS = "\0"  # No file that has one is read.
_BYTES_FOR_A_CELL = 48  # as text, as a number and as an input
_SNIFFED_LINES, _SNIFFED_CHARACTERS, _ROWS_SEARCHED = 200, 2**18, 100
_CELLS_IN_A_BLOCK, _FEWEST_ROWS = 2**12, 64  # A block that stays in the cache is read twice as fast.
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"(?<![^;\t|\n])( *[-+]?[\d.]+),(\d+(?:[eE][-+]?\d+)? *)(?![^;\t|\n])")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)

Row = tuple[int, list[str]]  # with the line on which it starts


class Grid(NamedTuple):
    path: Path
    names: list[str]
    has_header: bool
    blocks: list[list[str]]  # For some rows, each column's cells as one text, which takes far less memory.
    lines: np.ndarray
    delimiter: str

    def joined(self, place: int) -> str:
        return BETWEEN_CELLS.join(block[place] for block in self.blocks)

    def cells(self, place: int) -> Iterator[str]:
        return map(str.strip, chain.from_iterable(block[place].split(BETWEEN_CELLS) for block in self.blocks))


def read_grid(path: Path, expected: Collection[str], notes: Notes) -> Grid:
    """`expected` are names that the header is likely to have."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            with io.TextIOWrapper(stream, "utf-8-sig") as text:
                lines = _lines(text)
                head = list(islice(lines, _SNIFFED_LINES))
                delimiter = _sniff(head)
                return _grid(path, _rows(chain(head, lines), delimiter), delimiter, expected, notes)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text. Save it as CSV with that encoding (in Excel, as 'CSV UTF-8')"
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise FileError(f"cannot read the table {path}: {problem}")


def _lines(text: IO[str]) -> Iterator[str]:
    characters, most = 0, min(MOST_CHARACTERS, host_bytes_free() // 4)
    for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
        characters += len(line)
        if len(line) > LONGEST_LINE:
            raise csv.Error(f"line {number} is longer than the limit of {LONGEST_LINE:,} characters")
        if characters > most:
            raise csv.Error(f"it has more than {most:,} characters, the limit with the memory that is free")
        if BETWEEN_CELLS in line:
            raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "UTF-16, or no text at all")
        yield unicodedata.normalize("NFC", line)  # An accent has two spellings.


def _sniff(head: list[str]) -> str:
    """DuckDB sees a copy of the first lines, since it would take a user's file name for a glob or a URL.

    It is not left to read the rows, because it passes over those above the widest in silence.
    """
    import duckdb

    # Decimal commas can outnumber the semicolons between them.
    sample = [_DECIMAL_COMMA.sub(r"\1.\2", line) if re.search("[;\t|]", line) else line for line in head]
    sample = sample[: max(5, _SNIFFED_CHARACTERS // max(map(len, sample), default=1))]
    if max((line.count(mark) for line in sample for mark in _DELIMITERS), default=0) >= MOST_COLUMNS:
        raise csv.Error(f"it has more columns than the limit of {MOST_COLUMNS:,}")
    closed = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    query = """select Delimiter from sniff_csv(?, header = false, all_varchar = true, quote = '"',
               escape = '"', comment = '', ignore_errors = true, strict_mode = false)"""
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=closed) as database:
        (copy := Path(folder, "sample.csv")).write_text(text := "".join(sample), "utf-8")
        with suppress(duckdb.Error):
            if (delimiter := database.execute(query, [str(copy)]).fetchall()[0][0]) in text:
                return delimiter
    return max(_DELIMITERS, key=text.count)  # Reading the rows will name the line that is at fault.


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    """Those that are not empty."""
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit of" in str(error) or "the limit" in str(error):
                raise
            raise csv.Error(
                f"a quoted cell that starts on line {start} does not end properly ({error})"
            ) from None
        if cells is None:
            return
        if cells and (cells[0].strip() or any(map(str.strip, cells))):
            yield start, cells
        start = reader.line_num + 1


def _filled(cells: list[str]) -> list[int]:
    return [place for place, cell in enumerate(cells) if cell.strip()]


def _find_top(head: list[Row], expected: Collection[str]) -> tuple[int, bool]:
    """The first row of the table proper, below any title, and whether it is a header."""
    wanted = {loosely(name) for name in expected if not looks_numeric(name)}
    counts = [len(_filled(cells)) for _, cells in head]
    usual = max(Counter(counts).items(), key=lambda item: (item[0] > 1, item[1], item[0]))[0]
    is_wide = [count > usual // 2 for count in counts]
    named = [len(wanted.intersection(map(loosely, cells))) for _, cells in head]
    if any(named):
        return max(range(len(head)), key=lambda row: (named[row] * is_wide[row], named[row])), True
    width = Counter(len(cells) for _, cells in head).most_common(1)[0][0]
    for row, (_, cells) in enumerate(head):
        is_data = any(map(looks_numeric, cells)) and len(cells) >= width
        if is_wide[row] or is_data:
            is_count = len(cells) > 2 and cells == [str(place) for place in range(len(cells))]
            return row, is_count or not is_data
    return 0, True


def _grid(path: Path, rows: Iterator[Row], delimiter: str, expected: Collection[str], notes: Notes) -> Grid:
    head = list(islice(rows, _ROWS_SEARCHED))
    if not head:
        raise csv.Error("it is empty")
    top, has_header = _find_top(head, expected)
    line, first = head[top]
    if len(first) > MOST_COLUMNS:
        raise csv.Error(f"it has more columns than the limit of {MOST_COLUMNS:,}")
    if top:
        above = f"Left out {counted(top, 'row')} above line {line} of {path}, as a title."
        is_like_data = any(sum(map(looks_numeric, cells)) > 1 for _, cells in head[:top])
        (notes.warn if is_like_data else notes.append)(above)
    names = [" ".join(cell.split()) * has_header or f"column {place}" for place, cell in enumerate(first, 1)]
    body = _body(chain(head[top + has_header :], rows), first, has_header, line, path, notes)
    blocks, lines, room = [], [], host_bytes_free() // _BYTES_FOR_A_CELL
    while block := list(islice(body, max(_FEWEST_ROWS, _CELLS_IN_A_BLOCK // len(names)))):
        lines.append(np.array([number for number, _ in block]))
        blocks.append(list(map(BETWEEN_CELLS.join, zip(*(cells for _, cells in block), strict=True))))
        if (room := room - len(block) * (len(names) + 1)) < 0:
            raise csv.Error(f"the memory that is free holds it only up to line {block[-1][0]:,}")
    if not blocks:
        raise csv.Error(f"it has no rows below its header, {some(names)}")
    return Grid(path, names, has_header, blocks, np.concatenate(lines), delimiter)


def _body(
    rows: Iterator[Row], first: list[str], has_header: bool, top: int, path: Path, notes: Notes
) -> Iterator[Row]:
    """The rows of data, each as wide as the `first` row, without remarks, repeated headers and totals."""
    width, used = len(first), _filled(first)[-1] + 1
    left_out: dict[str, list[int]] = {"a remark": [], "a repeated header": [], "a total": []}
    short: Row | None = None  # Lone cells are a footnote if no row follows them.
    last: Row | None = None
    for row in rows:
        line, cells = row
        if has_header and cells == first:
            left_out["a repeated header"].append(line)
        elif len(cells) < used and (len(cells) == 1 or cells[0].startswith("#")):
            left_out["a remark"].append(line)
            short = short or (None if cells[0].startswith("#") else row)
        elif short or (len(cells) != width and (len(cells) < used or _filled(cells)[-1] >= width)):
            line, cells = short or row
            raise csv.Error(
                f"line {line} has {counted(len(cells), 'cell')}, but line {top} has {width}. "
                "Give every row the same number, and put quotes round text that holds the separator"
            )
        else:
            if last is not None:
                yield last
            last = row if len(cells) == width else (line, (cells + [""] * width)[:width])
    if last is not None:
        label, *rest = [cell.strip() for cell in last[1] if cell.strip()]
        if _SUMMARY.fullmatch(label) and rest and all(map(looks_numeric, rest)):
            left_out["a total"].append(last[0])
        else:
            yield last
    for reason, lines in left_out.items():
        if lines:
            notes.warn(f"Left out line {some(lines)} of {path}, as {reason}.")
