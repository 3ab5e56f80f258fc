"""Parses numbers and dates as people write them. An ambiguous spelling is never guessed at."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

from dlcore.data.preparation import VERSION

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
    """Parses a number whose decimal mark is `point`, or returns None. "5%" is 0.05, and "(5)" is -5."""
    match = _NUMBERS[point].fullmatch(" ".join(text.replace("\N{MINUS SIGN}", "-").split()))
    if match is None:
        return math.inf if text.lower().lstrip("+-") in ("inf", "infinity") else None
    value = float(match["digits"].translate(_DROPPED[point]) + (match["exponent"] or ""))
    is_negative = match["open"] or "-" in (match["sign"], match["late_sign"])
    return (-value if is_negative else value) / (100 if match["percent"] else 1)


def looks_numeric(text: str) -> bool:
    return any(number(text.strip(), point) is not None for point in _NUMBERS)


_CURRENCY = r"(?:USD|EUR|GBP|CHF|CNY|RMB|JPY|INR|CAD|AUD|US\$|R\$|Rs\.?|kr\.?|[\uffe5₩₽₺])"
_WITH_UNIT = re.compile(
    rf"(?P<before>{_CURRENCY}) ?(?P<late>[-+]?\d.*)"
    r"|(?P<early>[-+\N{MINUS SIGN}]?[\d.,' ]*\d)\s?(?P<after>(?:[^\W\d_]|[°℃℉])[^\d]{0,11}|c?m[23])"
)
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789.,+-%"}
_MULTIPLIERS = {"k", "m", "b", "bn", "mn", "mio", "thousand", "million", "billion", "千", "万", "亿", "万元"}


def split_unit(text: str) -> tuple[str, str]:
    """Splits "12 kg" into "12" and "kg". Text with no unit comes back whole, with an empty one."""
    if len(text) > _LONGEST_CELL or not (match := _WITH_UNIT.fullmatch(text)):
        return text, ""
    unit = match["before"] or match["after"]
    is_prefixed = re.fullmatch("[mM](Wh?|V|Ah?|J|Hz|Pa)", unit)
    unit = unit[0] + unit[1:].casefold() if is_prefixed else unit.casefold()  # mW is not MW.
    return match["late"] or match["early"], unit.removesuffix("s") if len(unit) > 2 else unit


def shared_unit(texts: list[str]) -> str:
    """Returns the unit that the cells agree on, or "" if there is none."""
    counts = Counter(split_unit(text)[1] for text in texts)
    bare = counts.pop("", 0)
    unit, count = max(counts.items(), key=lambda item: item[1], default=("", 0))
    # A bare 12 beside "13 kg" is in kilograms, but a bare 900 beside "1.2k" is not in thousands.
    others = counts.total() - count + bare * (unit in _MULTIPLIERS)
    return unit if count >= bare and others <= count // 20 else ""


def _quantity(point: str, unit: str, version: int, text: str) -> float | None:
    text = text.translate(_FULL_WIDTH) if version > 1 else text
    digits, found = split_unit(text) if unit else (text, "")
    return number(digits if found == unit else text, point)


_DAYS = {
    "day first": ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y", "%d.%m.%y"),
    "month first": ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"),
}
_PLAIN_DAYS = (
    "%Y/%m/%d",
    "%Y-%m-%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
)
# These are read from version 2 on.
_MORE_DAYS = (
    *("%b %d %Y", "%B %d %Y", "%b-%d-%Y", "%b. %d, %Y", "%d %b %y", "%d/%b/%Y", "%d%b%Y", "%Y.%m.%d"),
    *(
        "%a, %d %b %Y",
        "%a %b %d %Y",
        "%A, %B %d, %Y",
        "%A, %d %B %Y",
        "%Y年%m月%d日",
        "%Y년 %m월 %d일",
        "%Y%m%d",
    ),
    *("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%Y-%b", "%Y %b", "%Y年%m月"),
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].{1,30})?")
_TIME = re.compile(r"\s+(\d\d?):([0-5]?\d)(?::([0-5]?\d(?:\.\d+)?))?(?:\s*([ap])m)?$", re.IGNORECASE)
_QUARTER = re.compile(r"(?P<year>\d{4})[- ]?Q(?P<quarter>[1-4])")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_LONGEST_CELL = 48


@lru_cache(2**14)
def _day(order: str, version: int, text: str) -> datetime | None:
    if version > 1:
        text = _QUARTER.sub(lambda found: f"{found['year']}-{3 * int(found['quarter']) - 2}", text)
        text = _ORDINAL.sub("", text)
    is_digits = text.isdigit()
    if not re.search(r"\d\d", text) or (is_digits and len(text) != 8):
        return None
    for pattern in (*_DAYS[order], *_PLAIN_DAYS, *(_MORE_DAYS if version > 1 else ())):
        with suppress(ValueError):
            day = datetime.strptime(text, pattern)
            # 4711-03 is a part number, and no month.
            return day if pattern not in _MORE_DAYS or 1700 <= day.year <= 2200 else None
    return None


def _date(order: str, version: int, text: str) -> float | None:
    """Parses a date into seconds since 1970 in its local time. Version 1 converts to UTC."""
    if len(text) > _LONGEST_CELL:
        return None
    if _ISO_DATE.fullmatch(text):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=UTC if version > 1 else moment.tzinfo or UTC).timestamp()
    time = _TIME.search(text)
    if (day := _day(order, version, text[: time.start()] if time else text)) is None:
        return None
    hour, minute, second, half = time.groups("0") if time else "0000"
    if int(hour) > (23 if half == "0" else 12):
        return None
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.lower() == "p")
    return day.replace(tzinfo=UTC).timestamp() + 3600 * hours + 60 * int(minute) + float(second)


type Parser = Callable[[str], float | None]


def parsers(kind: str, unit: str = "", version: int = VERSION) -> dict[str, Parser]:
    """Returns the two parsers for numbers, or for dates, by the name of their format."""
    if kind == "number":
        return {point: partial(_quantity, point, unit, version) for point in _NUMBERS}
    return {order: partial(_date, order, version) for order in _DAYS}


def infer_format(kind: str, texts: Iterable[str]) -> str | None:
    """Returns the format of the first cell that parses in only one of the two."""
    ways = parsers(kind)
    for text in texts:
        if len(possible := [name for name, read in ways.items() if read(text) is not None]) == 1:
            return possible[0]
    return None
