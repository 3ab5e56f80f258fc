"""Shows callbacks the learning rates in use, while a trainer's schedule scales the optimizer's own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self


class ScheduledRate(float):
    """A rate in use, which remembers its `base` rate and whether anything has been computed from it.

    That tells `group["lr"] *= 0.5`, whose result includes the schedule's factor, from `group["lr"] = 1e-4`.
    """

    __slots__ = ("base", "factor", "is_used")
    __array_priority__ = 1.0  # Makes `np.float64(0.5) * rate` come here.
    base: float
    factor: float
    is_used: bool

    def __new__(cls, base: float, factor: float) -> Self:
        rate = super().__new__(cls, base * factor)
        rate.base, rate.factor, rate.is_used = base, factor, False
        return rate

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.real,)


def _noting_use(name: str) -> Any:
    def method(self: ScheduledRate, *arguments: Any) -> Any:
        self.is_used = True
        return getattr(self.real, name)(*arguments)

    return method


for _name in "add radd sub rsub mul rmul truediv pow float round lt le gt ge".split():  # noqa: SIM905
    setattr(ScheduledRate, f"__{_name}__", _noting_use(f"__{_name}__"))


@contextmanager
def showing_rates(groups: Sequence[dict[str, Any]], factor: float) -> Iterator[None]:
    """Meanwhile each group's `lr` is its base rate times `factor`.

    An assigned number that was computed from a shown rate becomes the rate in use, and any other the base.
    """
    shown = [(group, ScheduledRate(group["lr"], factor)) for group in groups if factor != 1 and "lr" in group]
    for group, rate in shown:
        group["lr"] = rate
    try:
        yield
    finally:
        is_used = any(rate.is_used for _, rate in shown)
        for group, rate in shown:
            assigned = group["lr"]
            if type(assigned) is ScheduledRate:
                group.update(with_base_rates(group))
            elif assigned == rate.real and (is_used or factor):
                group["lr"] = rate.base
            elif is_used and factor:
                group["lr"] = assigned / factor


def with_base_rates(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's entries, with each `ScheduledRate` replaced by its base."""
    return {key: value.base if type(value) is ScheduledRate else value for key, value in group.items()}
