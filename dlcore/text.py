"""Names and numbers, as people read them."""

import re
from collections.abc import Sequence

# Control characters, what reorders or breaks a line, and the stand-ins for undecodable bytes in a file name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST_PADDING = 80  # One very long name must not push a whole column off the screen.


def printable(text: object) -> str:
    """One line, with an escape such as \\x1b for each character that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def number(value: float | None) -> str:
    """A figure of any size, since a target may be in millions or in millionths. None is a dash."""
    if value is None:
        return "-"
    size = abs(value)
    if 100 <= size < 1e12:
        return f"{value:,.2f}"
    return f"{value:.4f}" if 0.01 <= size < 100 or size == 0 else f"{value:.3g}"


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """The lines of a table. `sides` has "<" or ">" for each column."""
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return [layout.format(*row).rstrip() for row in rows]
