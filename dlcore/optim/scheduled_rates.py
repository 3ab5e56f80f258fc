"""Shows callbacks the learning rates in use, while a trainer's schedule scales the optimizer's own."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


def _on_both(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: "ScheduledRate", other: Any) -> Any:
        is_rate = isinstance(other, ScheduledRate)
        pairs = (
            (float(self), float(other) if is_rate else other),
            (self.base, other.base if is_rate else other),
        )
        in_use, base = (operation(b, a) if is_reflected else operation(a, b) for a, b in pairs)
        return ScheduledRate(in_use, base) if isinstance(in_use, float) else in_use

    return method


class ScheduledRate(float):
    """A rate in use that remembers the `base` rate behind it. Arithmetic applies to both.

    So `group["lr"] *= 0.5` in a callback halves the base rate, and the schedule is not applied twice.
    """

    __slots__ = ("base",)
    __array_priority__ = 1.0  # Makes `np.float64(0.5) * rate` come here.
    base: float

    def __new__(cls, in_use: float, base: float) -> "ScheduledRate":
        rate = super().__new__(cls, in_use)
        rate.base = base
        return rate

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    __add__ = __radd__ = _on_both(operator.add)
    __mul__ = __rmul__ = _on_both(operator.mul)
    __sub__, __rsub__ = _on_both(operator.sub), _on_both(operator.sub, is_reflected=True)
    __truediv__ = _on_both(operator.truediv)


@contextmanager
def showing_rates(groups: Sequence[dict[str, Any]], factor: float) -> Iterator[None]:
    """Meanwhile each group's `lr` is its base rate times `factor`. A number assigned there is a new base."""
    shown = [
        (group, ScheduledRate(group["lr"] * factor, group["lr"]))
        for group in groups
        if "lr" in group and factor != 1
    ]
    for group, rate in shown:
        group["lr"] = rate
    try:
        yield
    finally:
        for group, rate in shown:
            if (
                type(group["lr"]) is float and group["lr"] == rate != 0
            ):  # It was read, converted and put back.
                group["lr"] = rate
        for group in groups if shown else ():
            group.update(with_base_rates(group))


def with_base_rates(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's entries, with each `ScheduledRate` replaced by its base."""
    return {key: value.base if type(value) is ScheduledRate else value for key, value in group.items()}
