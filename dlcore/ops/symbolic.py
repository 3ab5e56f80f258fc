"""Turns a user's pointwise function of tensors into one rule, with a gradient derived from its steps.

The function runs on symbols at every call, which only lists its steps. Every number that it uses becomes an
operand, so the same rule and the same kernels serve when a number changes, and none goes stale.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from dlcore.errors import UsageError
from dlcore.ir.dtypes import FLOAT32
from dlcore.ir.formula import Expr, constant, where
from dlcore.ops.core import StandIn, apply
from dlcore.ops.rules import expect, expect_floats
from dlcore.ops.rules.pointwise import PointwiseRule
from dlcore.ops.tensor import Tensor

# All of it becomes one kernel, whose arguments are limited.
MOST_STEPS, MOST_OPERANDS = 100, 40
_OPERATORS = "add sub mul truediv floordiv mod pow"
_METHODS = (
    "abs add clamp div eq exp expm1 isnan log log1p maximum minimum mul pow relu sigmoid sqrt square sub tanh"
)
_INSTEAD = "for anything else, write the forward method of a Module"

# A rule and the places of its operands: steps count up from 0, and operands count down from -1.
type Steps = tuple[tuple[PointwiseRule, tuple[int, ...]], ...]

detached = PointwiseRule(lambda x: x)


class _Listing:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.steps: list[tuple[PointwiseRule, tuple[int, ...]]] = []
        self.operands: list[Any] = []

    def place_of(self, operand: Any) -> int:
        if isinstance(operand, Symbol):
            expect(operand.listing is self, "values of this call of the function", "one kept from another")
            return operand.place
        self.operands.append(operand)
        return -len(self.operands)

    def symbol(self, operand: Any) -> Symbol:
        return Symbol(self, self.place_of(operand))

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> int:
        """Lists the function's steps, and gives the place of its result."""
        result = function(*inputs)
        expected = "the function to return one value made from its input"
        expect(isinstance(result, Symbol), expected, type(result).__name__)
        return self.place_of(result)


class Symbol(StandIn):
    """Stands for one element of a tensor in a traced function. It has the tensor's pointwise methods."""

    __array_priority__ = 1.0  # Makes `np.float32(2) * symbol` a symbol.
    __hash__ = object.__hash__

    def __init__(self, listing: _Listing, place: int) -> None:
        self.listing, self.place, self.dtype = listing, place, listing.dtype

    def take(self, rule: Any, operands: Sequence[Any]) -> Symbol:
        expect(isinstance(rule, PointwiseRule), f"pointwise operations only ({_INSTEAD})", "another kind")
        listing = self.listing
        listing.steps.append((rule, tuple(map(listing.place_of, operands))))
        if len(listing.steps) > MOST_STEPS or len(listing.operands) > MOST_OPERANDS:
            limits = f"{MOST_STEPS} operations on {MOST_OPERANDS} tensors and numbers"
            raise UsageError(f"expected a function of at most {limits}: {_INSTEAD}")
        return Symbol(listing, len(listing.steps) - 1)

    def detach(self) -> Symbol:
        return self.take(detached, [self])

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "a pointwise function runs once for all elements, so it cannot use Python's if, and, or, max or "
            "min on its input: use dl.where(condition, a, b), &, |, dl.maximum or x.clamp"
        )

    def __float__(self, *unused: Any, **options: Any) -> NoReturn:
        raise UsageError(
            "a pointwise function's input is no number or array, so math and NumPy cannot take it: "
            "use dlcore's own functions, as in x.exp() or dl.exp(x)"
        )

    __int__ = __index__ = __array__ = __float__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UsageError(f"expected one of the pointwise methods {_METHODS}, got '{name}': {_INSTEAD}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise UsageError(f"a pointwise function cannot index its input: {_INSTEAD}")

    def float(self) -> Symbol:
        return Tensor.mul(self, 1.0)  # type: ignore[arg-type, return-value]


for _name in (
    *_METHODS.split(),
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *(f"__{name}__" for name in ("abs", "neg", "invert", "and", "or", "lt", "le", "gt", "ge", "eq", "ne")),
):
    setattr(Symbol, _name, vars(Tensor)[_name])


def _values(steps: Steps, operands: Sequence[Expr]) -> dict[int, Expr]:
    values = {~position: operand for position, operand in enumerate(operands)}
    for place, (rule, sources) in enumerate(steps):
        arguments = [values[source] for source in sources]
        rule.accept(*arguments)
        values[place] = rule.value(*arguments)
    return values


def _derivative(steps: Steps, result: int, grad: Expr, operands: Sequence[Expr], position: int) -> Expr:
    """Differentiates by one operand in forward mode, so that `where` drops the NaN of a branch not taken."""
    values, tangents = _values(steps, operands), {~position: grad}
    masked: set[int] = set()  # steps whose derivative a relu, clamp or the like may have set to 0
    for place, (rule, sources) in enumerate(steps):
        arguments = [values[place], *(values[source] for source in sources)]
        for which, source in enumerate(sources):
            if source in tangents and rule.gradient is not None:
                term = rule.gradient_term(which, tangents[source], *arguments)
                if source in masked:  # It stays 0 even where this step's own is infinite: relu(x).sqrt().
                    term = where(tangents[source] == 0, 0.0, term)
                if term.op in ("where", "constant"):
                    masked.add(place)
                tangents[place] = tangents[place] + term if place in tangents else term
    return tangents.get(result, constant(0, grad.dtype))


class _Derivatives:
    """Derives each operand's gradient term on demand."""

    def __init__(self, steps: Steps, result: int, grad: Expr, output: Expr, *operands: Expr) -> None:
        self.derive = partial(_derivative, steps, result, grad, operands)

    def __getitem__(self, position: int) -> Expr:
        return self.derive(position)


class _OnceDifferentiable(PointwiseRule):
    """Marks a rule with no second derivative, since its gradient formula does not show what was detached."""

    is_once_differentiable = True


@lru_cache(maxsize=256)
def _rule(steps: Steps, result: int) -> PointwiseRule:
    kind = _OnceDifferentiable if any(rule is detached for rule, _ in steps) else PointwiseRule
    return kind(
        lambda *operands: _values(steps, operands)[result],
        partial(_Derivatives, steps, result),
        lambda first, *others: expect_floats(input=first),
    )


def apply_function(function: Callable[..., Any], *inputs: Any) -> Any:
    """Applies `function(*inputs)` as one operation.

    The first input is a tensor; the others may be anything.
    """
    if any(isinstance(x, Symbol) for x in inputs):  # Inside another such function, it adds to that one.
        return function(*inputs)
    expect(inputs and isinstance(inputs[0], Tensor), "a tensor as the first input", repr(inputs[:1]))
    listing = _Listing(inputs[0].dtype)
    result = listing.run(function, [listing.symbol(x) if isinstance(x, Tensor) else x for x in inputs])
    return apply(_rule(tuple(listing.steps), result), listing.operands)


def as_text(function: Callable[..., Any], rules: Mapping[str, PointwiseRule]) -> str | None:
    """Serialises a function of one tensor and numbers, as in "exp(x); add(#0, 1)".

    Returns None for others.
    """
    listing, names = _Listing(np.dtype(FLOAT32)), {rule: name for name, rule in rules.items()}
    try:
        result = listing.run(function, [listing.symbol(None)])
    except Exception:  # It may want further inputs. Whatever is wrong, its weights must still be saved.
        return None
    numbers = [x.item() if isinstance(x, np.generic) else x for x in listing.operands[1:]]
    if not all(isinstance(x, int | float) for x in numbers) or any(r not in names for r, _ in listing.steps):
        return None
    words = ["x", *map(json.dumps, numbers)]
    return "; ".join(
        f"{names[rule]}({', '.join(f'#{source}' if source >= 0 else words[~source] for source in sources)})"
        for rule, sources in listing.steps[: result + 1]
    )


def from_text(text: str, rules: Mapping[str, PointwiseRule], x: Symbol) -> Symbol:
    """Takes `x` through the steps that `as_text` wrote. They can name nothing but `rules`."""
    known = {"x": x}
    try:
        for place, step in enumerate(filter(None, text.split("; ", MOST_STEPS))):
            ((name, words),) = re.findall(r"^(\w+)\(([-+#.\w, ]+)\)$", step)
            operands = [known[word] if word in known else json.loads(word) for word in words.split(", ")]
            inspect.signature(rules[name].value).bind(*operands)
            if any(operand is None for operand in operands):
                raise ValueError(step)
            known[f"#{place}"] = x = x.take(rules[name], operands)
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"expected steps that this version of dlcore knows, got {text!r:.200}") from None
    return x
