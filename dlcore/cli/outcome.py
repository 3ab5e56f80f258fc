"""What a command hands back."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """The same result twice: `report` for `--json`, and `text` for people."""

    report: dict[str, Any]
    text: str
    status: int = 0
