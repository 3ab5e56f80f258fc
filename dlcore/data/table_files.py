"""Turns a table's file into CSV text: text in any encoding, gzip, spreadsheets and Parquet."""

import csv
import gzip
import io
import os
import re
import tempfile
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import Any

from dlcore.backends.host_memory import host_bytes_free
from dlcore.backends.threads import get_num_threads
from dlcore.data.folders import suffix
from dlcore.data.notes import Notes, Unreadable, some
from dlcore.data.targets import fold_name
from dlcore.errors import FileError
from dlcore.extras import require

SPREADSHEET_SUFFIXES, PARQUET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
# A folder is searched for these. A README.txt beside the data is no table.
DATA_SUFFIXES = (".csv", ".tsv", ".data", ".test", *SPREADSHEET_SUFFIXES, *PARQUET_SUFFIXES)
TABLE_SUFFIXES = (*DATA_SUFFIXES, ".tab", ".txt", ".dat")
MAX_BYTES = 2**32
_BYTES_FOR_A_CELL = 48  # as text, as a number and as an input
_TOP_ROWS = 20
_UNICODE = ("utf_8", "utf_16")
# With every code page as a candidate, a mostly numeric Western file is taken for cp775 or hp_roman8.
_CODE_PAGES = ("cp1252", "gb18030", "cp932", "cp1251")
# A typed 1.234 is written as 1.2340, which cannot be mistaken for a thousand.
_LIKE_THOUSANDS = r"^(-?\d{1,3}\.\d{3})$"


@cache
def _database() -> Any:
    """Returns an empty DuckDB database. It is cached: opening one costs as much as a small table."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    _close_before_fork()
    return duckdb.connect(config=offline | {"temp_directory": ""})


@cache
def _close_before_fork() -> None:
    """Registers a fork handler, once: a child that inherits an open database crashes as it exits."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_database.cache_clear)


@contextmanager
def reading(path: Path) -> Iterator[tuple[Any, Path]]:
    """Yields a DuckDB connection and a scratch folder, and turns failures into a `FileError` about `path`.

    DuckDB gets only copies in that folder, since it would take a user's file name for a glob or a URL.
    """
    import duckdb

    try:
        with tempfile.TemporaryDirectory() as folder, _database().cursor() as db:
            # The optimizer has nothing to gain on plain scans, and its time is quadratic in the columns.
            db.execute("pragma disable_optimizer; set enable_progress_bar = false")
            db.execute(f"set threads = {get_num_threads()}")
            yield db, Path(folder)
    except (Unreadable, OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, duckdb.Error) as error:
        problem = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise FileError(f"cannot read the table {path}: {problem}") from None


def expect_room(rows: int, columns: int) -> None:
    if rows * (columns + 1) * _BYTES_FOR_A_CELL > host_bytes_free():
        raise Unreadable(f"{rows:,} rows of {columns:,} columns do not fit in the memory that is free")


def read_text(
    path: Path,
    db: Any,
    scratch: Path,
    expected: Collection[str],
    encoding: str | None,
    training_encoding: str | None,
    notes: Notes,
) -> tuple[str, str | None]:
    """Returns the table as text with "\\n" line ends, and the file's encoding unless that is Unicode.

    `expected` are names that the header is likely to have. `encoding` is the user's choice.
    `training_encoding` is that of the training file: a few rows would be too little to detect it from.
    """
    most = min(MAX_BYTES, host_bytes_free() // 8)
    with open(path, "rb") as file:
        is_gzip, size = file.peek().startswith(b"\x1f\x8b"), os.fstat(file.fileno()).st_size
        stream, wanted = (gzip.GzipFile(fileobj=file), most) if is_gzip else (file, size or most)
        content = stream.read(wanted + 1) if size <= most else b""
    if max(size, len(content)) > most:
        raise Unreadable(f"it has more than {most:,} bytes, the limit with the memory that is free")
    if suffix(path) in SPREADSHEET_SUFFIXES:
        text, encoding = _spreadsheet(content, most, expected, path, notes), None
    elif suffix(path) in PARQUET_SUFFIXES:
        text, encoding = _parquet(content, db, scratch), None
    else:
        text, encoding = _decoded(content, encoding, training_encoding, path, notes)
    if "\0" in text:
        raise Unreadable("it holds NUL bytes, so it is no text, or needs an encoding such as utf-16-le")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # NFC, so that composed and decomposed accents compare equal.
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff")), encoding


def _decoded(
    content: bytes, encoding: str | None, usual: str | None, path: Path, notes: Notes
) -> tuple[str, str | None]:
    from charset_normalizer import from_bytes

    if encoding is not None:
        try:
            return content.decode(encoding), encoding
        except (LookupError, ValueError) as error:
            raise Unreadable(f"it cannot be decoded as {encoding!r} ({error})") from None
    candidates = [*_UNICODE, *([usual] if usual else _CODE_PAGES)]
    # Tables are not prose, so no candidate is dropped for looking untidy, and valid UTF-8 always wins.
    matches = from_bytes(content, cp_isolation=candidates, threshold=inf, preemptive_behaviour=False)
    usable = (match for match in matches if "\0" not in str(match)[:_TOP_ROWS])  # UTF-16 is valid UTF-8 too.
    best = min(usable, key=lambda match: "utf_8" not in match.could_be_from_charset, default=matches.best())
    if best is None:
        raise Unreadable(f"it is in none of the encodings {some(candidates)}: give its own with --encoding")
    if best.encoding in _UNICODE:
        return str(best), None
    example = re.findall(r"\w{0,9}[^\0-\x7f]\w{0,9}", str(best)[: 2**20])[:1]
    notes.append(
        f"Read {path} as {best.encoding}, in which it has {some(example) or 'few special letters'}. "
        "If that is garbled, give another with --encoding."
    )
    return str(best), best.encoding


def _spreadsheet(content: bytes, most: int, expected: Collection[str], path: Path, notes: Notes) -> str:
    """Returns, as CSV, the first sheet that has the most `expected` names in its top rows."""
    calamine = require("python_calamine", "excel", "Reading a spreadsheet")

    def names_found(sheet: Any) -> int:
        top = {fold_name(str(cell)) for row in sheet.to_python(nrows=_TOP_ROWS) for cell in row}
        return len(top.intersection(map(fold_name, expected)))

    if content.startswith(b"PK"):
        _expect_small_sheets(zipfile.ZipFile(io.BytesIO(content)), most)
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # on merged cells
            sheets = filter(attrgetter("height"), map(book.get_sheet_by_name, book.sheet_names))
            sheet = max(sheets, key=names_found, default=None)
    except calamine.CalamineError as error:
        raise Unreadable(f"it is damaged, has a password, or is no spreadsheet ({error})") from None
    if sheet is None:
        return ""
    if len(book.sheet_names) > 1:
        notes.warn(f"Read only the sheet {sheet.name!r} of {path}, which has {some(book.sheet_names)}.")
    rows = sheet.to_python(skip_empty_area=False)  # Lines keep the sheet's row numbers.
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell_text, row[sheet.start[1] :]) for row in rows)
    return text.getvalue()


def _expect_small_sheets(archive: zipfile.ZipFile, most: int) -> None:
    """Raises for a huge sheet: calamine allocates its whole bounding box, and aborts if it cannot."""
    if sum(member.file_size for member in archive.infolist()) > most:
        raise Unreadable(f"it unpacks to more than {most:,} bytes, the limit with the memory that is free")
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and (
            places := re.findall(rb"\sr=[\"']([A-Z]{1,3})(\d{1,10})", archive.read(name))
        ):
            letters = max((column for column, _ in places), key=lambda column: (len(column), column))
            columns = sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))
            expect_room(max(int(row) for _, row in places), columns)


def _cell_text(value: Any) -> str:
    if isinstance(value, float):  # Excel keeps 15 digits.
        return re.sub(_LIKE_THOUSANDS, r"\g<1>0", f"{value:.15g}")
    return " ".join(str(value).split())


def _parquet(content: bytes, db: Any, scratch: Path) -> str:
    (copy := scratch / "table.parquet").write_bytes(content)
    table = db.read_parquet(str(copy))
    expect_room(*table.shape)
    cells = [
        f"#{place}"
        if not str(kind).startswith(("DOUBLE", "FLOAT", "DECIMAL"))
        else rf"regexp_replace(#{place}::varchar, '{_LIKE_THOUSANDS}', '\10')"
        for place, kind in enumerate(table.types, 1)
    ]
    text = io.StringIO()
    csv.writer(text).writerow(table.columns)
    table.project(", ".join(cells)).write_csv(str(scratch / "parquet.csv"), header=False)
    return text.getvalue() + (scratch / "parquet.csv").read_text("utf-8")
