"""Translates formulas to ONNX operators. Well-known ones become single nodes, which runtimes fuse."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dlcore.export.onnx.nodes import Builder, Wire, constant
from dlcore.ir import formula as f
from dlcore.ir.dtypes import BOOL, FLOAT32, INT32, UINT8
from dlcore.ir.formula import Formula, Instruction
from dlcore.ops.rules import pointwise

_OPERATORS = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "neg": "Neg", "abs": "Abs", "div": "Div", "pow": "Pow",
    "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh", "cos": "Cos", "floor": "Floor",
    "quot": "Div", "lt": "Less", "le": "LessOrEqual", "eq": "Equal", "and": "And", "or": "Or", "not": "Not",
    "where": "Where",
}  # fmt: skip


@cache
def _idioms() -> list[tuple[Formula, str]]:
    """Lists the formulas that one operator computes, from the same inputs. The first match is taken."""
    functions: list[tuple[Callable[..., f.Expr], str]] = [
        (lambda x: x * 1.0, ""),
        (lambda x: f.at_least(x, 0), "Relu"),
        (f.at_least, "Max"),
        (f.at_most, "Min"),
        (pointwise.clamp_min.value, "Max"),
        (pointwise.clamp_max.value, "Min"),
        (lambda x: 1.0 / (1.0 + f.exp(-x)), "Sigmoid"),
    ]
    return [(Formula.trace(made, [FLOAT32] * made.__code__.co_argcount), kind) for made, kind in functions]


def _match(idiom: Formula, steps: Sequence[Instruction], place: int) -> list[int] | None:
    """Returns the steps that stand for the idiom's inputs, if the step at `place` is its result."""
    found: dict[int, int] = {}

    def fits(wanted: Instruction, place: int) -> bool:
        step = steps[place]
        if wanted.op == "input":
            return step.dtype == wanted.dtype and found.setdefault(wanted.value, place) == place
        same = (step.op, step.dtype, step.value) == (wanted.op, wanted.dtype, wanted.value)
        return same and all(fits(idiom.steps[a], b) for a, b in zip(wanted.args, step.args, strict=True))

    return (
        [found[position] for position in sorted(found)]
        if fits(idiom.steps[idiom.results[0]], place)
        else None
    )


def translate_formula(graph: Builder, formula: Formula, inputs: Sequence[Wire]) -> list[Wire]:
    wires: list[Wire] = []
    for place, step in enumerate(formula.steps):
        for idiom, kind in _idioms():
            if (matched := _match(idiom, formula.steps, place)) is not None:
                operands = [wires[found] for found in matched]
                wires.append(graph.add(kind, *operands) if kind else operands[0])
                break
        else:
            if step.op == "input":
                wires.append(inputs[step.value])
            elif step.op == "constant":
                with np.errstate(over="ignore"):
                    wires.append(constant(np.array(step.value).astype(step.dtype)))
            else:
                dtype = formula.steps[step.args[-1]].dtype
                wires.append(_step(graph, step, [wires[arg] for arg in step.args], dtype))
    return [wires[result] for result in formula.results]


def _step(graph: Builder, step: Instruction, operands: list[Wire], dtype: str) -> Wire:
    """`dtype` is that of the operands."""
    if step.op == "cast":
        return graph.cast(operands[0], step.dtype)
    if dtype in (BOOL, UINT8) and step.op not in f.LOGIC:  # Few operators take these.
        first = 1 if step.op == "where" else 0
        widened = [*operands[:first], *(graph.cast(wire, INT32) for wire in operands[first:])]
        result = _step(graph, step, widened, INT32)
        return result if step.op in f.COMPARISONS else graph.cast(result, dtype)
    if step.op == "ne":
        return graph.add("Not", graph.add("Equal", *operands))
    if step.op == "rem":
        return graph.add("Mod", *operands, fmod=1)
    if step.op == "expm1":  # tanh(x / 2) * (exp(x) + 1), which does not cancel near 0
        (x,) = operands
        half = graph.add("Tanh", graph.add("Mul", x, constant(0.5, dtype)))
        return graph.add("Mul", half, graph.add("Add", graph.add("Exp", x), constant(1, dtype)))
    return graph.add(_OPERATORS[step.op], *operands)


def needed_inputs(formula: Formula) -> list[Any]:
    """Returns the positions of the inputs that each result depends on."""
    return formula.evaluate(
        [{position} for position in range(len(formula.input_dtypes))], lambda step, *args: set().union(*args)
    )
