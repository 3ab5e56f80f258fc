"""The result that every command returns."""

from typing import Any, NamedTuple


class CommandResult(NamedTuple):
    """A command's result: `report` for `--json`, `text` for people, and the exit `status`."""

    report: dict[str, Any]
    text: str
    status: int = 0
