"""Prints pointwise formulas as CUDA. The source depends on how operands broadcast, but on no size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlcore.backends.cuda.kernel import (
    C_TYPES,
    Kernel,
    Parameter,
    arguments_for,
    file_source,
    make_kernel,
)
from dlcore.ir import layout
from dlcore.ir.dtypes import FLOAT32, INT32, INT64, UINT8
from dlcore.ir.formula import Formula, Step
from dlcore.ir.layout import Shape

_FORMS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}", "abs": "fabsf({})",
    "pow": "powf({}, {})", "sqrt": "sqrtf({})", "exp": "expf({})", "expm1": "expm1f({})", "log": "logf({})",
    "tanh": "tanhf({})", "cos": "cosf({})", "floor": "floorf({})", "rem": "fmodf({}, {})",
    "quot": "{} / {}",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}",
    "and": "{} && {}", "or": "{} || {}", "not": "!{}", "where": "{} ? {} : {}", "cast": "{}",
}  # fmt: skip

# Signed overflow is undefined, so integers wrap round as unsigned ones. The compiler drops the unused bits.
_INTEGER_FORMS = _FORMS | {
    "add": "0ull + {} + {}", "sub": "0ull + {} - {}", "mul": "1ull * {} * {}", "neg": "0ull - {}",
    "abs": "{0} > 0 ? {0} : 0ull - {0}",
}  # fmt: skip

# Patterns of three loops are given a fourth, so that few distinct kernels are compiled.
_DEEP_NEST = 4


class Indexing(NamedTuple):
    """How the inputs of a formula are found for `element`, and the int arguments which that code needs."""

    lines: list[str]
    places: list[str]
    sizes: dict[str, int]


def broadcast_indexing(shape: Shape, input_shapes: Sequence[Shape]) -> Indexing:
    whole = layout.broadcast_strides(shape, len(shape))
    strides = [layout.broadcast_strides(input_shape, len(shape)) for input_shape in input_shapes]
    partial = list(dict.fromkeys(steps for steps in strides if steps != whole and any(steps)))
    places = [
        "element" if steps == whole else f"place{partial.index(steps)}" if any(steps) else "0"
        for steps in strides
    ]
    if not partial:
        return Indexing([], places, {})

    extents, (_, *partial) = layout.collapse(shape, [whole, *partial])
    depth = len(extents) if len(extents) <= 2 else max(len(extents), _DEEP_NEST)
    padding = depth - len(extents)
    lines, sizes = ["int rest = element;"], {}
    for level in range(depth - 1, 0, -1):
        sizes[f"size{level}"] = ((1,) * padding + extents)[level]
        lines += [f"const int at{level} = rest % size{level};", f"rest /= size{level};"]
    lines.append("const int at0 = rest;")
    for k, steps in enumerate(partial):
        sizes |= {f"stride{k}_{level}": step for level, step in enumerate((0,) * padding + steps)}
        terms = " + ".join(f"at{level} * stride{k}_{level}" for level in range(depth))
        lines.append(f"const int place{k} = {terms};")
    return Indexing(lines, places, sizes)


def _literal(number: float, dtype: str) -> str:
    with np.errstate(over="ignore"):
        stored = np.array(number).astype(dtype)
    if dtype != FLOAT32:
        # C has no literal for the lowest integer.
        return f"{int(stored) + 1}ll - 1" if stored == np.iinfo(INT64).min else f"{int(stored)}ll"
    return f"{float(stored)!r}f" if math.isfinite(stored) else f"__int_as_float({stored.view(INT32)})"


def _expression(step: Step, places: Sequence[str]) -> str:
    if step.op == "input":
        return f"in{step.value}[{places[step.value]}]"
    if step.op == "constant":
        return _literal(step.value, step.dtype)
    text = (_FORMS if step.dtype == FLOAT32 else _INTEGER_FORMS)[step.op].format(
        *(f"v{k}" for k in step.args)
    )
    # A GPU would clamp a float to the range of a byte. Other devices wrap round.
    return f"int({text})" if step.op == "cast" and step.dtype == UINT8 else text


def _statements(formula: Formula, indexing: Indexing, target: str) -> str:
    """Every input is read before any result is stored, so a result may replace an input."""
    steps = (
        f"const {C_TYPES[step.dtype]} v{k} = {_expression(step, indexing.places)};"
        for k, step in enumerate(formula.steps)
    )
    stores = (f"{target.format(k)} = v{result};" for k, result in enumerate(formula.results))
    return "\n".join([*indexing.lines, *steps, *stores])


def _parameters(formula: Formula, indexing: Indexing, *others: Parameter) -> tuple[Parameter, ...]:
    return (
        *(Parameter(f"in{k}", dtype, "input") for k, dtype in enumerate(formula.input_dtypes)),
        *(Parameter(name, INT32, "scalar") for name in indexing.sizes),
        *others,
        *(Parameter(f"out{k}", dtype, "output") for k, dtype in enumerate(formula.result_dtypes)),
    )


def map_kernel(formula: Formula, indexing: Indexing) -> Kernel:
    """Stores the formula's results at every element."""
    body = f"const int element = i;\n{_statements(formula, indexing, 'out{}[element]')}"
    return make_kernel("map", _parameters(formula, indexing), "", body, False)


def sum_kernel(formula: Formula, indexing: Indexing) -> Kernel:
    """Sums the formula's results, which have one type, along `lines`."""
    (dtype,) = set(formula.result_dtypes)
    source = file_source("reduce.cu", dtype)
    fields, (lines,) = arguments_for(source, ["Lines lines"])
    count = len(formula.results)
    totals = ", ".join(f"out{k}" for k in range(count))
    terms = _statements(formula, indexing, "terms[{}]")
    body = f"sum_lines<{count}>({lines}, {{{totals}}}, [=](int element, T* terms) {{\n{terms}\n}});"
    return make_kernel("sum", _parameters(formula, indexing, *fields), source, body, True)


def operands(inputs: Sequence[object], outputs: Sequence[object], indexing: Indexing) -> dict[str, object]:
    """The arguments of a printed kernel, by name."""
    arrays = {f"in{k}": x for k, x in enumerate(inputs)} | {f"out{k}": y for k, y in enumerate(outputs)}
    return {**arrays, **indexing.sizes}
