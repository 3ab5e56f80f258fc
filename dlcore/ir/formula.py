"""Traces elementwise Python functions into formulas: scalar steps that any backend can run or print.

A step's arguments all have one type (apart from the condition of `where`), because tracing inserts
the casts. The only steps on a narrow float are casts to and from float32, where its arithmetic is done.
Fusing two formulas is calling one on the results of the other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dlcore.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT64,
    NARROW_FLOATS,
    compute_dtype,
    numpy_dtype,
    of_number,
    promote,
)

# Every backend implements these, and "input", "constant", "cast" and "where".
ARITHMETIC = ("add", "sub", "mul", "neg", "abs")  # floats and integers; integers wrap round
REAL = ("div", "rem", "pow", "sqrt", "exp", "expm1", "log", "tanh", "cos", "floor")  # floats only
WHOLE = ("quot",)  # int64 only, by neither 0 nor -1; rounds towards zero
COMPARISONS = ("lt", "le", "eq", "ne")  # any type to bool; only "ne" is true of NaN
LOGIC = ("and", "or", "not")  # bool only

_SLOW_STEPS = {
    "cos": 100, "rem": 100, "quot": 100, "pow": 45, "log": 16, "tanh": 16, "expm1": 14, "exp": 12,
    "div": 5, "sqrt": 5,
}  # fmt: skip


class Expr:
    """Represents a scalar inside a formula that is being traced."""

    __slots__ = ("args", "dtype", "op", "value")

    def __init__(self, op: str, dtype: str, args: tuple[Expr, ...] = (), value: Any = None) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value

    def to(self, dtype: str) -> Expr:
        if dtype == self.dtype:
            return self
        if FLOAT32 not in (dtype, self.dtype) and (dtype in NARROW_FLOATS or self.dtype in NARROW_FLOATS):
            return self.to(FLOAT32).to(dtype)
        numpy_dtype(dtype)  # Imports ml_dtypes if needed, so that NumPy knows "bfloat16".
        return Expr("cast", dtype, (self,))

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its arguments: use where(condition, a, b)")

    def __add__(self, other: Operand) -> Expr:
        return _step("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _step("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _step("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _step("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _step("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return _step("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _step("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _step("div", other, self)

    def __pow__(self, other: Operand) -> Expr:
        return _step("pow", self, other)

    def __neg__(self) -> Expr:
        return _step("neg", self)

    def __abs__(self) -> Expr:
        return _step("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return _step("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _step("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _step("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _step("le", other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _step("eq", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _step("ne", self, other)

    def __and__(self, other: Operand) -> Expr:
        return _step("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _step("or", self, other)

    def __invert__(self) -> Expr:
        return _step("not", self)


type Operand = Expr | float


def constant(number: float, dtype: str) -> Expr:
    kind = float if dtype in FLOATS else bool if dtype == BOOL else int
    return Expr("constant", compute_dtype(dtype), value=kind(number)).to(dtype)


def _common_type(operands: Sequence[Operand]) -> str:
    dtype = promote(BOOL, *(operand.dtype for operand in operands if isinstance(operand, Expr)))
    return promote(dtype, *(of_number(n, dtype) for n in operands if not isinstance(n, Expr)))


def _converted(operands: Sequence[Operand], dtype: str) -> tuple[Expr, ...]:
    return tuple(x.to(dtype) if isinstance(x, Expr) else constant(x, dtype) for x in operands)


def _step(op: str, *operands: Operand) -> Expr:
    dtype = BOOL if op in LOGIC else _common_type(operands)
    if op in REAL and dtype not in FLOATS:
        dtype = FLOAT32
    if dtype in NARROW_FLOATS or (op in ARITHMETIC and dtype == BOOL):
        result = _step(op, *_converted(operands, FLOAT32))
        return result if op in COMPARISONS else result.to(dtype)
    return Expr(op, BOOL if op in COMPARISONS else dtype, _converted(operands, dtype))


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    dtype = _common_type((a, b))
    wide = compute_dtype(dtype)
    return Expr("where", wide, (condition.to(BOOL), *_converted((a, b), wide))).to(dtype)


def sqrt(x: Expr) -> Expr:
    return _step("sqrt", x)


def exp(x: Expr) -> Expr:
    return _step("exp", x)


def expm1(x: Expr) -> Expr:
    return _step("expm1", x)


def log(x: Expr) -> Expr:
    return _step("log", x)


def tanh(x: Expr) -> Expr:
    return _step("tanh", x)


def cos(x: Expr) -> Expr:
    return _step("cos", x)


def floor(x: Expr) -> Expr:
    return _step("floor", x)


def rem(a: Expr, b: Expr) -> Expr:
    """Returns the exact remainder, with the sign of `a`, as C's `fmod` does."""
    return _step("rem", a, b)


def quot(a: Expr, b: Expr) -> Expr:
    """Divides integers towards zero, and gives 0 where `b` is 0.

    It never divides by 0 or -1, which can trap.
    """
    a, b = a.to(INT64), b.to(INT64)
    would_trap = (b == 0) | (b == -1)
    return where(would_trap, a * b, _step("quot", a, where(would_trap, 1, b)))


def at_least(x: Expr, low: Operand) -> Expr:
    """Returns `max(x, low)`, keeping a NaN in `x`."""
    return where(x < low, low, x)


def at_most(x: Expr, high: Operand) -> Expr:
    """Returns `min(x, high)`, keeping a NaN in `x`."""
    return where(x > high, high, x)


def is_finite(x: Expr) -> Expr:
    return abs(x) < float("inf")


class Instruction(NamedTuple):
    op: str
    dtype: str
    args: tuple[int, ...]  # earlier steps
    value: Any  # an input's position, or a constant's number


@dataclass(frozen=True, eq=False)
class Formula:
    """Holds straight-line scalar code with no step repeated. Formulas are equal if their `repr`s are."""

    input_dtypes: tuple[str, ...]
    steps: tuple[Instruction, ...]
    results: tuple[int, ...]

    @cached_property
    def _text(self) -> str:
        """Returns the key for equality.

        Comparing the steps would fail: 0.0 equals -0.0, and NaN equals nothing.
        """
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @staticmethod
    def trace(function: Callable[..., Expr | Sequence[Expr]], dtypes: Sequence[str]) -> Formula:
        returned = function(*(Expr("input", dtype, value=i) for i, dtype in enumerate(dtypes)))
        steps: list[Instruction] = []
        distinct: dict[tuple[Any, ...], int] = {}
        visited: dict[int, int] = {}

        def visit(expr: Expr) -> int:
            place = visited.get(id(expr))
            if place is None:
                op, dtype, args, value = expr.op, expr.dtype, tuple(map(visit, expr.args)), expr.value
                # By its text, since 0.0 equals -0.0 and NaN does not equal itself.
                key = op, dtype, args, None if value is None else repr(value)
                place = visited[id(expr)] = distinct.setdefault(key, len(steps))
                if place == len(steps):
                    steps.append(Instruction(op, dtype, args, value))
            return place

        results = tuple(map(visit, [returned] if isinstance(returned, Expr) else returned))
        return Formula(tuple(dtypes), tuple(steps), results)

    @property
    def result_dtypes(self) -> tuple[str, ...]:
        return tuple(self.steps[result].dtype for result in self.results)

    @property
    def cost(self) -> int:
        """Estimates the cost of one element, in additions."""
        return sum(_SLOW_STEPS.get(step.op, 1) for step in self.steps if step.args)

    @property
    def used_inputs(self) -> list[int]:
        return sorted(step.value for step in self.steps if step.op == "input")

    def evaluate(self, inputs: Sequence[Any], run_step: Callable[..., Any]) -> list[Any]:
        """Walks the steps, calling `run_step(step, *arguments)` for all but the inputs."""
        values: list[Any] = []
        for step in self.steps:
            arguments = (values[arg] for arg in step.args)
            values.append(inputs[step.value] if step.op == "input" else run_step(step, *arguments))
        return [values[result] for result in self.results]

    def __call__(self, *inputs: Expr | None) -> list[Expr]:
        return self.evaluate(inputs, lambda step, *args: Expr(step.op, step.dtype, args, step.value))
