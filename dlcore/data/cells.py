"""Numbers and dates as people write them. A spelling that could mean two things is not guessed at."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial

# In a column of text, "none" and a dash may well be values.
NO_TEXT = frozenset(("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"))
_NO_NUMBER = {text.lower() for text in NO_TEXT} | {
    "none",
    "nat",
    "-",
    "--",
    ".",
    "\N{EN DASH}",
    "\N{EM DASH}",
}

_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_UNIT = r"\s?[$€£¥₹]?\s?"


def _number_pattern(point: str, group: str) -> re.Pattern[str]:
    digits = rf"(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{2,3}})*[{group}{_SPACES}]\d{{3}}|\d+)"
    return re.compile(
        rf"(?P<open>\()?(?P<sign>[-+]?){_UNIT}(?P<late_sign>-?)"
        rf"(?P<digits>{digits}(?:[{point}]\d*)?|[{point}]\d+)(?P<exponent>[eE][-+]?\d+)?"
        rf"(?:\s?(?P<percent>%)|{_UNIT})(?(open)\))"
    )


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_DROPPED = {
    ".": str.maketrans("", "", "," + _SPACES),
    ",": str.maketrans(",", ".", "." + _SPACES),
}


def is_no_number(text: str) -> bool:
    return text.lower() in _NO_NUMBER


def number(text: str, point: str) -> float | None:
    """With `point` as the decimal mark. A percentage is a fraction, and brackets mean a negative amount."""
    match = _NUMBERS[point].fullmatch(" ".join(text.replace("\N{MINUS SIGN}", "-").split()))
    if match is None:
        return math.inf if text.lower().lstrip("+-") in ("inf", "infinity") else None
    value = float(match["digits"].translate(_DROPPED[point]) + (match["exponent"] or ""))
    is_negative = match["open"] or "-" in (match["sign"], match["late_sign"])
    return (-value if is_negative else value) / (100 if match["percent"] else 1)


def looks_numeric(text: str) -> bool:
    return any(number(text.strip(), point) is not None for point in _NUMBERS)


_DAYS = {
    "day first": ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y", "%d.%m.%y"),
    "month first": ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"),
}
_PLAIN_DAYS = (
    "%Y/%m/%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%Y-%m-%d",
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE = re.compile(r"(\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]|[A-Za-z]{3,9} \d\d?, )\d{1,4}([ T].{1,30})?")


def _date(patterns: list[str], text: str) -> float | None:
    """Seconds since 1970, in UTC unless it names a zone."""
    if not _DATE.fullmatch(text):
        return None
    for pattern in patterns:
        try:
            moment = datetime.strptime(text, pattern) if pattern else datetime.fromisoformat(text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            continue
        if pattern != patterns[0]:  # The next cell is most likely spelled alike.
            patterns.insert(0, patterns.pop(patterns.index(pattern)))
        return seconds
    return None


Reading = Callable[[str], float | None]


def readings(kind: str) -> dict[str, Reading]:
    """The ways in which a column of numbers, or of dates, may be meant."""
    if kind == "number":
        return {point: partial(number, point=point) for point in _NUMBERS}
    return {
        order: partial(_date, ["", *(day + time for day in (*days, *_PLAIN_DAYS) for time in _TIMES)])
        for order, days in _DAYS.items()
    }


def only_reading(kind: str, texts: Iterable[str]) -> str | None:
    """The reading that the first cell with just one allows."""
    ways = readings(kind)
    for text in texts:
        if len(possible := [name for name, read in ways.items() if read(text) is not None]) == 1:
            return possible[0]
    return None
