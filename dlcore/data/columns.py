"""What a table's columns hold: numbers, dates, categories, or nothing that a model should learn from."""

import re
from collections import Counter
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from dlcore.data import cells
from dlcore.data.grid import BETWEEN_CELLS, Grid
from dlcore.data.notes import Notes, counted, some
from dlcore.data.targets import loosely, numbers_as_names
from dlcore.errors import FileError

_STRAY_SHARE, _FEW_WORDS, _FEW_NUMBERS, _CELLS_TRIED = 0.05, 3, 10, 1000
_FILE_CELLS_TRIED = 2**16
_LARGEST_NUMBER = 1e37  # Differences must fit in float32.
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid|key|no|nr|index|idx|row|number|#)\.?|id[\W_].*|unnamed: \d+)|.*[a-z](Id|ID)"
)
_ADVICE = {
    "number": "Write numbers with a decimal point and with no mark between thousands, separated by commas",
    "date": "Write dates as YYYY-MM-DD",
}


class Values(NamedTuple):
    """Numbers and dates are float64, with NaN where missing. Categories are strings, with "" there."""

    kind: str
    array: np.ndarray

    def are_present(self) -> np.ndarray:
        return self.array != "" if self.kind == "category" else ~np.isnan(self.array)


class Interpreter:
    def __init__(self, grid: Grid, notes: Notes) -> None:
        self.grid, self.notes = grid, notes

    def where(self, place: int) -> str:
        return f"the column {self.grid.names[place]!r} of {self.grid.path}"

    def values(self, place: int, kind: str | None = None) -> Values:
        """The column as this `kind`, or as the kind that most of its cells are."""
        if kind in (None, "number") and (plain := self._plain_numbers(place)) is not None:
            return self._finite(place, "number", plain)
        strings = list(self.grid.cells(place))
        counts = Counter(strings)
        for tried in ("number", "date") if kind is None else () if kind == "category" else (kind,):
            if (parsed := self._parse(place, tried, counts, kind is not None)) is not None:
                array = np.fromiter(map(parsed.__getitem__, strings), np.float64, len(strings))
                return self._finite(place, tried, array)
        names = {cell: "" if cell in cells.NO_TEXT else " ".join(cell.split()) for cell in counts}
        return Values("category", np.array([names[cell] for cell in strings], object))

    def class_names(self, place: int) -> np.ndarray:
        """As categories, but 1 and 1.0 are one class."""
        names = self.values(place, "category").array
        present = names != ""
        if all(map(cells.looks_numeric, distinct := set(names[present]))):
            numbers = self.values(place, "number").array[present]
            if not any(re.match(r"0\d", name) for name in distinct) and (abs(numbers) < 2**53).all():
                names[present] = numbers_as_names(numbers)
        return names

    def _plain_numbers(self, place: int) -> np.ndarray | None:
        """The quick way, where there is no doubt about the decimal mark."""
        text = self.grid.joined(place)
        # Python reads 1_2 as 12.
        if "_" in text or ("." in text and self._usual_readings["number"] != "."):
            return None
        try:
            return np.array([cell or "nan" for cell in text.split(BETWEEN_CELLS)], np.float64)
        except ValueError:
            return None

    @cached_property
    def _usual_readings(self) -> dict[str, str | None]:
        """How the file writes numbers and dates, as far as its first rows agree."""
        firsts = map(self.grid.cells, range(len(self.grid.names))[:_CELLS_TRIED])
        rows = min(_CELLS_TRIED, _FILE_CELLS_TRIED // min(len(self.grid.names), _CELLS_TRIED))
        columns = [[cell for cell in islice(column, rows) if not cell.isdigit()] for column in firsts]
        found = {}
        for kind in _ADVICE:
            ways = {cells.only_reading(kind, column) for column in columns} - {None}
            found[kind] = ways.pop() if len(ways) == 1 else "both" if ways else None
        has_commas = any(re.fullmatch(r"\W*\d+,\d+\W*", cell) for column in columns for cell in column)
        if found["number"] is None and self.grid.delimiter != ";" and not has_commas:
            found["number"] = "."
        return found

    def _parse(
        self, place: int, kind: str, counts: Counter[str], is_required: bool
    ) -> dict[str, float] | None:
        """The value of each distinct cell, or None if the column is not of this kind."""
        filled = [cell for cell in counts if not cells.is_no_number(cell)]
        ways = cells.readings(kind)
        tried = filled[:: 1 + len(filled) // _CELLS_TRIED]
        if filled and not is_required and all(read(c) is None for c in tried for read in ways.values()):
            return None
        read_as = {name: [read(cell) for cell in filled] for name, read in ways.items()}
        words = [c for c, *found in zip(filled, *read_as.values(), strict=True) if found == [None, None]]
        strays, total = sum(counts[word] for word in words), sum(counts[cell] for cell in filled)
        is_rare = strays <= max(1, _STRAY_SHARE * total) and (strays < total or not total)
        is_gap = len(words) <= _FEW_WORDS and len(filled) - len(words) > _FEW_NUMBERS
        if not (is_rare or is_gap):
            if is_required and strays > max(1, total / 2):
                raise FileError(f"expected {kind}s in {self.where(place)}, got {self._cell(place, words[0])}")
            if not is_required:
                if 2 * strays < total:
                    self.notes.warn(
                        f"Read {self.where(place)} as text: beside {kind}s it has {some(words, 3)}."
                    )
                return None
        values = self._choose(place, kind, filled, read_as)
        if words:
            self.notes.warn(
                f"Took {counted(strays, 'cell')} with no {kind} in {self.where(place)} as missing, "
                f"such as {self._cell(place, words[0])}."
            )
        found = dict(zip(filled, values, strict=True))
        return {cell: np.nan if (value := found.get(cell)) is None else value for cell in counts}

    def _choose(
        self, place: int, kind: str, filled: list[str], read_as: dict[str, list]
    ) -> list[float | None]:
        first, second = read_as.values()
        differing = [row for row in zip(filled, first, second, strict=True) if row[1] != row[2]]
        only_first = next((cell for cell, _, other in differing if other is None), None)
        only_second = next((cell for cell, other, _ in differing if other is None), None)
        if only_first and only_second:
            raise FileError(
                f"{self.where(place)} writes {kind}s in two ways: {self._cell(place, only_first)} and "
                f"{self._cell(place, only_second)}. {_ADVICE[kind]}"
            )
        if only_first or only_second or not differing:
            return second if only_second else first
        if (usual := self._usual_readings[kind]) in read_as:
            return read_as[usual]
        cell, one, other = differing[0]
        meanings = f"{one:g} or {other:g}" if kind == "number" else "day first or month first"
        raise FileError(
            f"in {self.where(place)}, {self._cell(place, cell)} is ambiguous: it may be {meanings}. "
            f"{_ADVICE[kind]}"
        )

    def _cell(self, place: int, cell: str) -> str:
        return f"{cell!r:.60} on line {self.grid.lines[list(self.grid.cells(place)).index(cell)]}"

    def _finite(self, place: int, kind: str, array: np.ndarray) -> Values:
        if (too_large := np.flatnonzero(abs(array) > _LARGEST_NUMBER)).size:
            cell = list(self.grid.cells(place))[too_large[0]]
            raise FileError(
                f"expected numbers up to {_LARGEST_NUMBER:g} in {self.where(place)}, "
                f"got {self._cell(place, cell)}. Empty the cell to have it filled in"
            )
        return Values(kind, array)

    def reason_to_ignore(self, place: int, values: Values) -> str | None:
        """Why a model could only learn this column by heart. Warns of one that is merely suspect."""
        name, present = self.grid.names[place], values.array[values.are_present()]
        count, has_id_name = len(present), bool(_ID_NAME.fullmatch(name))
        if not count:
            return "it is empty"
        if values.kind == "category":
            kinds = len(set(present))
            is_unique = kinds > max(20, count / 2) or (kinds == count and (count > 9 or has_id_name))
            return "most of its values occur once, like names or IDs" if is_unique else None
        if values.kind == "date" or count < 3 or (present != np.floor(present)).any():
            return None
        if not has_id_name and len(np.unique(present[:_CELLS_TRIED])) < min(count, _CELLS_TRIED):
            return None
        distinct, steps = np.unique(present), np.diff(present)
        is_count = count > 9 and distinct[0] in (0, 1) and distinct[-1] - distinct[0] == count - 1
        is_unnamed = self.grid.has_header and name == f"column {place + 1}"
        if (has_id_name or is_unnamed or is_count) and len(distinct) > 0.9 * count:
            return "it numbers the rows, like an ID"
        is_ordered = count > 9 and ((steps > 0).all() or (steps < 0).all())
        is_code = count > 49 and len(str(int(distinct[0]))) == len(str(int(distinct[-1])))
        if (loosely(name).endswith("id") and has_id_name) or is_ordered or is_code:
            self.notes.warn(f"Learning from {self.where(place)}, which may be an ID: if it is, ignore it.")
        return None
