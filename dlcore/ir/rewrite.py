"""Copies operations into a new graph, and replaces some on the way."""

from collections.abc import Callable, Sequence

from dlcore.context import context
from dlcore.ir.graph import Op, Program, Value

# Given an operation and its inputs in the new graph: the values that replace its outputs, or None to copy it.
type Replace = Callable[[Op, list[Value]], Sequence[Value] | None]


def copy_ops(
    ops: Sequence[Op], mapping: dict[Value, Value], replace: Replace | None = None, origin: str = ""
) -> None:
    """Applies `ops` again to the values that `mapping` gives, and adds their results to it."""
    for op in ops:
        inputs = [mapping.get(value, value) for value in op.inputs]
        outer, context.origin = context.origin, op.origin or origin
        try:
            outputs = replace(op, inputs) if replace else None
            if outputs is None:
                outputs = Op(op.primitive, inputs).outputs
        finally:
            context.origin = outer
        mapping.update(zip(op.outputs, outputs, strict=True))


def rewrite(program: Program, replace: Replace) -> Program:
    """Returns the program with some operations replaced and dead code dropped."""
    mapping: dict[Value, Value] = {}
    copy_ops(program.ops, mapping, replace)
    outputs = [mapping.get(value, value) for value in program.outputs]
    writes = {target: mapping.get(value, value) for target, value in program.writes.items()}
    return Program(program.inputs, program.scalars, outputs, writes, program.precision)
