"""Defines each operation as a rule: its checks, its result and its gradient, on symbolic `Value`s.

A rule takes its operands (a `Value` for each tensor or Python number, `None` for one left out), then its
settings. It runs once for each combination of shapes and settings, so nothing in it needs to be quick.
"""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple, NoReturn

from dlcore.compiler.op_graph import Check
from dlcore.errors import IndexingError, UsageError
from dlcore.ir.dtypes import FLOATS
from dlcore.ir.graph import Value


def derived(*grads: Value) -> NoReturn:
    """Stands for the gradient that follows from the primitives' own derivative rules."""
    raise NotImplementedError


class Result(NamedTuple):
    output: Value
    # From the output's gradient to each operand's, or None for no gradient. Write one only where it is
    # faster or more accurate than the derived one. Gradients that nobody needs are never computed.
    backward: Callable[..., Sequence[Value | None]] | None = derived
    extras: Sequence[Value] = ()  # further outputs
    checks: Sequence[Check] = ()
    with_gradient: int = 1  # how many outputs, from the first, have one for `backward` to take
    scalar_dtype: str | None = None  # a dtype that the Python numbers among the operands must fit


class PythonScalar(Value):
    """Marks an operand that was given as a Python number, which yields to every tensor in type promotion."""

    __slots__ = ()


def expect(condition: object, expected: str, got: object) -> None:
    if not condition:
        raise UsageError(f"expected {expected}, got {got}")


def expect_floats(**operands: Value | None) -> None:
    """Raises unless the operands that are present have one floating dtype."""
    (first_name, first), *others = ((name, value) for name, value in operands.items() if value is not None)
    expect(first.dtype in FLOATS, f"a floating-point {first_name}", first.dtype)
    for name, value in others:
        got = f"{first.dtype} and {value.dtype}"
        expect(value.dtype == first.dtype, f"the {first_name} and the {name} to have one dtype", got)


def axis_of(dim: int, rank: int) -> int:
    """Converts a `dim`, which may be negative, to an axis counted from the front."""
    if type(dim) is not int:
        expect(isinstance(dim, Integral), "an integer dimension", repr(dim))
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexingError(f"expected a dimension from {-rank} to {rank - 1}, got {dim}")
    return int(dim) % rank
