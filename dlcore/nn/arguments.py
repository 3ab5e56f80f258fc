"""Checks on the arguments of layers and functions."""

from typing import Any

import numpy as np

from dlcore.errors import UsageError

_NUMBERS = float, int, np.integer, np.floating


def check(owner: str, name: str, value: Any, valid: object, expected: str) -> None:
    if not valid:
        error = UsageError(f"expected {name} to be {expected}, got {value!r:.500}")
        error.layer = owner
        raise error


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and type(value) is not bool


def whole(owner: str, name: str, value: Any, least: int = 1) -> int:
    check(owner, name, value, _is_whole(value, least), f"a whole number of at least {least}")
    return int(value)


def pair(owner: str, name: str, value: Any, least: int = 1, allow_none: bool = False) -> tuple[Any, Any]:
    """One whole number for both axes, or one for each."""
    if type(value) is tuple and len(value) == 2:  # What layers pass on every call.
        a, b = value
        if type(a) is type(b) is int and a >= least <= b:
            return value
    sides = tuple(value) if isinstance(value, tuple | list) else (value,)
    valid = len(sides) in (1, 2) and all(_is_whole(n, least) or (allow_none and n is None) for n in sides)
    check(owner, name, value, valid, f"a whole number of at least {least}, or a pair of them")
    a, b = (None if n is None else int(n) for n in (sides[0], sides[-1]))
    return a, b


def fraction(owner: str, name: str, value: Any) -> float:
    check(owner, name, value, is_number(value) and 0 <= value <= 1, "between 0 and 1")
    return float(value)


def non_negative(owner: str, name: str, value: Any) -> float:
    check(owner, name, value, is_number(value) and 0 <= value < float("inf"), "a finite number of at least 0")
    return float(value)


def positive(owner: str, name: str, value: Any) -> float:
    check(owner, name, value, is_number(value) and 0 < value < float("inf"), "a finite number above 0")
    return float(value)


def finite(owner: str, name: str, value: Any) -> float:
    check(owner, name, value, is_number(value) and abs(value) < float("inf"), "a finite number")
    return float(value)


def integer(owner: str, name: str, value: Any) -> int:
    check(owner, name, value, isinstance(value, int | np.integer), "an integer")
    return int(value)


def conv_padding(owner: str, padding: Any) -> tuple[int, int] | str:
    if not isinstance(padding, str):
        return pair(owner, "padding", padding, 0)
    check(owner, "padding", padding, padding in ("same", "valid"), '"same", "valid" or a number of cells')
    return padding


def reduction_of(owner: str, reduction: Any, size_average: Any = None, reduce: Any = None) -> str:
    check(owner, "size_average", size_average, size_average is None, "None (use reduction=)")
    check(owner, "reduce", reduce, reduce is None, "None (use reduction=)")
    check(owner, "reduction", reduction, reduction in ("mean", "sum", "none"), '"mean", "sum" or "none"')
    return reduction
