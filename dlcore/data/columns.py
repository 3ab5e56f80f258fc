"""Reads a table's columns as numbers, dates or categories."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dlcore.data import cells
from dlcore.data.grid import RawTable
from dlcore.data.notes import counted, some
from dlcore.data.preparation import Column
from dlcore.data.targets import numbers_as_names
from dlcore.errors import FileError

_MAX_UNPARSED_FRACTION, _FEW_WORDS, _FEW_NUMBERS, _CELLS_TRIED, _DATES_TRIED = 0.05, 3, 10, 1000, 20
_MAX_SAVED_WORDS = 1000
_LARGEST_NUMBER = 1e37  # Differences must fit in float32.
_ADVICE = {
    "number": "Write numbers with a decimal point and with no mark between thousands, separated by commas",
    "date": "Write dates as YYYY-MM-DD",
}
_MAY_TELL = {"number": re.compile("[.,]"), "date": re.compile(r"^\d+[-./]\d+[-./]\d")}  # a format
_PROBABLY_POINT = "probably ."  # No cell shows the decimal mark, and nothing hints at a comma.
_CLOCK = re.compile(r"([01]\d|2[0-3])[0-5]\d")  # as in 0830
_DIGITS = re.compile(r"(\d{1,18})(\.0+)?")
_REGIONS = {"EU", "AS", "AF", "SA", "OC", "EMEA", "APAC", "LATAM"}


class Values(NamedTuple):
    """A column's values, and how they were read.

    Numbers and dates are float64, with NaN where missing. Categories are strings, with "" there.
    """

    column: Column
    array: np.ndarray

    @property
    def kind(self) -> str:
        return self.column.kind

    def notna(self) -> np.ndarray:
        return self.array != "" if self.kind == "category" else ~np.isnan(self.array)


class ColumnReader:
    """Reads the columns of `grid`. `saved_formats` are those of the training file, if this is another."""

    def __init__(self, grid: RawTable, version: int, saved_formats: set[str | None]) -> None:
        self.grid, self.notes, self.version, self._saved_formats = grid, grid.notes, version, saved_formats
        self.had_semicolons = True  # whether the training file had them as its delimiter
        self._file_format = cache(self._find_file_format)

    def where(self, index: int) -> str:
        return f"the column {self.grid.names[index]!r} of {self.grid.path}"

    def cell(self, index: int, row: int) -> str:
        return f"{self.grid.cells(index)[row]!r:.60} on line {self.grid.lines[row]}"

    def infer_values(self, index: int, is_input: bool = True, usual: str | None = None) -> Values:
        """Parses a column as the kind that most of its cells are. `usual` is its format in training."""
        name, finds_codes = self.grid.names[index], is_input and self.version > 1
        values = self._plain_numbers(index, Column(name, format=usual))
        if values is None:
            strings = self.grid.cells(index)
            counts = Counter(strings)
            filled = [cell for cell in counts if not cells.is_no_number(cell)]
            if finds_codes and _are_codes(filled):
                return self.categories(index)
            unit = cells.shared_unit(_sample(filled, _CELLS_TRIED)) if self.version > 1 else ""
            values = self._parse(index, Column(name, format=usual, unit=unit), strings, counts, False)
            values = values or self._parse(index, Column(name, "date"), strings, counts, False)
        if values is None:
            return self.categories(index)
        if finds_codes and values.kind == "number" and _are_compact_dates(values.array):
            return self.read_as(index, Column(name, "date", format="unknown"))
        return values

    def read_as(self, index: int, column: Column) -> Values:
        """Parses a column in the way that the training data's `column` was parsed."""
        if column.kind == "category":
            return self.categories(index, column)
        values = self._plain_numbers(index, column) if column.kind == "number" else None
        if values is None:
            strings = self.grid.cells(index)
            values = self._parse(index, column, strings, Counter(strings), True)
        assert values is not None  # A kind that is required is read or refused.
        return values

    def categories(self, index: int, known: Column | None = None, keeps_na: bool = False) -> Values:
        """Reads a column as categories. `known` is the training data's column, if there is one."""
        strings = self.grid.cells(index)
        no_text = cells.NO_TEXT - {"NA"} if keeps_na else cells.NO_TEXT
        names = {cell: "" if cell in no_text else " ".join(cell.split()) for cell in set(strings)}
        numbers = {cell: int(found[1]) for cell in names if (found := _DIGITS.fullmatch(cell))}
        if known is not None and known.format == "digits":  # A spreadsheet turns 01234 into 1234 or 1234.0.
            codes = {
                int(found[1]): found[0] for c in known.categories if (found := _DIGITS.fullmatch(c or ""))
            }
            names |= {c: codes.get(n, c) for c, n in numbers.items() if c not in known.categories}
        is_digits = self.version > 1 and numbers and len(numbers) == sum(map(bool, names.values()))
        column = Column(self.grid.names[index], "category", ("",), format="digits" if is_digits else None)
        return Values(known or column, np.array(list(map(names.__getitem__, strings)), object))

    def class_names(self, index: int, known: tuple[str, ...]) -> Values:
        """Reads a column as class names: 1 and 1.0 are one class, and NA beside EU is a class."""
        column, names = self.categories(index, keeps_na=True)
        others = set(names) - {"", "NA"}
        is_code = others & _REGIONS or all(re.fullmatch("[A-Z]{2}", name) for name in others)
        if not ("NA" in known if known else self.version > 1 and others and is_code):
            names[names == "NA"] = ""
        present = names != ""
        if all(map(cells.looks_numeric, distinct := set(names[present]))):
            numbers = self.read_as(index, Column(column.name)).array[present]
            if not any(re.match(r"0\d", name) for name in distinct) and (abs(numbers) < 2**53).all():
                names[present] = numbers_as_names(numbers)
        return Values(column, names)

    def _plain_numbers(self, index: int, column: Column) -> Values | None:
        """Fast path: uses DuckDB's float64 column when the decimal mark is a point."""
        if (array := self.grid.numbers(index)) is None or self._default_format(column) != ".":
            return None
        is_shown = self._file_format("number") == "." or (array != np.floor(array))[~np.isnan(array)].any()
        return self._checked(index, self._in_format(column, "." if is_shown else None), array)

    def _find_file_format(self, kind: str) -> str | None:
        """Returns the format that the first rows show for `kind`, "both", `_PROBABLY_POINT` or None."""

        def telling(index: int) -> Iterator[str]:
            column = (row[index] for row in self.grid.head if index < len(row))
            return filter(_MAY_TELL[kind].search, column)

        indices = range(min(len(self.grid.names), _CELLS_TRIED))
        found = {cells.infer_format(kind, telling(index)) for index in indices} - {None}
        if kind == "number" and not found:
            has_commas = any(re.fullmatch(r"\W*\d+,\d+\W*", c) for index in indices for c in telling(index))
            return None if has_commas or self.grid.delimiter == ";" else _PROBABLY_POINT
        return found.pop() if len(found) == 1 else "both" if found else None

    def _default_format(self, column: Column) -> str | None:
        """Returns the format for ambiguous cells: the training file's, unless this one shows another."""
        shown, formats = self._file_format(column.kind), cells.parsers(column.kind)
        if column.format == "." and shown is None and self.grid.delimiter == ";" and not self.had_semicolons:
            return None  # It was saved again in a country with decimal commas, where 1,250 is no thousand.
        if column.format in formats and (shown not in formats or shown in self._saved_formats):
            return column.format
        return "." if shown == _PROBABLY_POINT else shown if shown in formats else None

    def _in_format(self, column: Column, found: str | None) -> Column:
        return replace(column, format=found or "unknown") if self.version > 1 else column

    def _parse(
        self, index: int, column: Column, strings: list[str], counts: Counter[str], is_required: bool
    ) -> Values | None:
        """Returns None if the cells are not of `column`'s kind, unless that kind `is_required`."""
        kind, missing = column.kind, set(column.missing)
        filled = [cell for cell in counts if not cells.is_no_number(cell) and cell not in missing]
        parsers = cells.parsers(kind, column.unit, 1 if is_required and not column.format else self.version)
        tried = _sample(filled, _DATES_TRIED if kind == "date" else _CELLS_TRIED)
        if filled and not is_required and all(read(c) is None for c in tried for read in parsers.values()):
            return None
        parsed_as = {name: [read(cell) for cell in filled] for name, read in parsers.items()}
        words = [c for c, *found in zip(filled, *parsed_as.values(), strict=True) if found == [None, None]]
        unparsed, total = sum(counts[word] for word in words), sum(counts[cell] for cell in filled)
        is_rare = unparsed <= max(1, _MAX_UNPARSED_FRACTION * total) and (unparsed < total or not total)
        is_gap = len(words) <= _FEW_WORDS and len(filled) - len(words) > _FEW_NUMBERS
        if not (is_rare or is_gap):
            if is_required and unparsed > max(1, total / 2):
                example = self.cell(index, strings.index(words[0]))
                raise FileError(f"expected {kind}s in {self.where(index)}, got {example}")
            if not is_required:
                if 2 * unparsed < total:
                    self.notes.warn(
                        f"Read {self.where(index)} as text: beside {kind}s it has {some(words, 3)}."
                    )
                return None
        chosen = self._choose_format(index, column, filled, parsed_as)
        if words:
            self.notes.warn(
                f"Took {counted(unparsed, 'cell')} with no {kind} in {self.where(index)} as missing, "
                f"such as {self.cell(index, strings.index(words[0]))}."
            )
        if self.version > 1:
            column = replace(column, missing=tuple(sorted(words)[:_MAX_SAVED_WORDS]))
        found = dict(zip(filled, parsed_as[chosen or next(iter(parsers))], strict=True))
        if kind == "number" and self.version > 1 and (column.format or not is_required):
            column = self._with_percent_checked(index, column, found, is_required)
        array = np.array(list(map(found.get, strings)), np.float64)  # None becomes NaN.
        return self._checked(index, self._in_format(column, chosen), array)

    def _with_percent_checked(
        self, index: int, column: Column, found: dict[str, float | None], is_known: bool
    ) -> Column:
        """Marks a column of percentages, and raises if 45%, which is 0.45, stands among numbers like 45."""
        if (percent := next((cell for cell in found if "%" in cell and found[cell]), None)) is None:
            return column
        plain = [abs(x) for cell, x in found.items() if x and "%" not in cell]
        usual = abs(column.fill) * (not column.is_percent) if is_known else np.median(plain or 0)
        if usual > 1:
            cell = self.cell(index, self.grid.cells(index).index(percent))
            raise FileError(
                f"in {self.where(index)}, {cell} has a "
                f"percent sign, unlike {'the training data' if is_known else 'other cells'}: write all alike"
            )
        return column if is_known else replace(column, is_percent=True)

    def _choose_format(
        self, index: int, column: Column, filled: list[str], parsed_as: dict[str, list]
    ) -> str | None:
        """Returns the format that the cells show, or the default; None if both give the same values."""

        def at(cell: str) -> str:
            return self.cell(index, self.grid.cells(index).index(cell))

        kind, (first, second) = column.kind, parsed_as
        differing = [row for row in zip(filled, *parsed_as.values(), strict=True) if row[1] != row[2]]
        only_first = next((cell for cell, _, other in differing if other is None), None)
        only_second = next((cell for cell, other, _ in differing if other is None), None)
        if only_first and only_second:
            raise FileError(
                f"{self.where(index)} writes {kind}s in two ways: {at(only_first)} and {at(only_second)}. "
                f"{_ADVICE[kind]}"
            )
        ambiguous = [cell for cell, one, other in differing if None not in (one, other)]
        is_lone = len(differing) == len(ambiguous) + 1 > _FEW_NUMBERS
        # One typing error, such as 1.200.500, must not multiply all the other cells by 1000.
        if only_second and is_lone and kind == "number" and self.grid.delimiter == "," and self.version > 1:
            raise FileError(
                f"in {self.where(index)}, {at(ambiguous[0])} is ambiguous: {at(only_second)} alone suggests "
                f"a decimal comma. {_ADVICE[kind]}"
            )
        if only_first or only_second:
            return first if only_first else second
        if not differing:
            return shown if (shown := self._file_format(kind)) in parsed_as else None
        if default := self._default_format(column):
            return default
        cell, one, other = differing[0]
        meanings = f"{one:g} or {other:g}" if kind == "number" else "day first or month first"
        raise FileError(
            f"in {self.where(index)}, {at(cell)} is ambiguous: it may be {meanings}. {_ADVICE[kind]}"
        )

    def _checked(self, index: int, column: Column, array: np.ndarray) -> Values:
        if (too_large := np.flatnonzero(abs(array) > _LARGEST_NUMBER)).size:
            raise FileError(
                f"expected numbers up to {_LARGEST_NUMBER:g} in {self.where(index)}, "
                f"got {self.cell(index, too_large[0])}. Empty the cell to have it filled in"
            )
        return Values(column, array)


def _sample(texts: list[str], most: int) -> list[str]:
    return texts[:: 1 + len(texts) // most]


def _are_codes(texts: list[str]) -> bool:
    """Whether they are digits with leading zeros, as postcodes are. Quantities have none."""
    digits = [text for text in texts if text.isdigit()]
    if len(digits) > 20 and all(map(_CLOCK.fullmatch, digits)):
        return False
    return len(digits) >= 0.9 * len(texts) and any(len(text) > 2 and text[0] == "0" for text in digits)


def _are_compact_dates(numbers: np.ndarray) -> bool:
    """Whether they are all dates such as 20240131."""
    if not 19000101 <= np.fmin.reduce(numbers) < np.fmax.reduce(numbers) <= 21001231:
        return False
    read = cells.parsers("date")["day first"]
    return all(n % 1 == 0 and read(f"{n:.0f}") is not None for n in np.unique(numbers[~np.isnan(numbers)]))
