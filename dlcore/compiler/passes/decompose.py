"""Replaces the primitives that a backend or an exporter lacks with their decompositions."""

from collections.abc import Callable, Sequence

from dlcore.ir.graph import Op, Primitive, Program, Value, ops_behind
from dlcore.ir.rewrite import copy_ops, rewrite

type Implements = Callable[[Primitive], bool]


def decompose(program: Program, implements: Implements) -> Program:
    """Returns the program with each op decomposed, recursively, until `implements` accepts its parts.

    An op that has no decomposition stays. If nothing needs replacing, the program itself is returned.
    """
    if all(implements(op.primitive) or not _may_decompose(op.primitive) for op in program.ops):
        return program
    return rewrite(program, lambda op, inputs: expand(op.primitive, inputs, implements))


def expand(primitive: Primitive, inputs: Sequence[Value], implements: Implements) -> Sequence[Value] | None:
    """Builds one op's outputs from primitives that `implements` accepts. Returns None if the op stays."""
    if implements(primitive):
        return None
    began = Op.next_serial()
    outputs = primitive.decompose(*inputs)
    if outputs is None:
        return None
    expected, got = list(primitive.specs(*inputs)), [value.spec for value in outputs]
    if got != expected:
        raise TypeError(f"{type(primitive).__name__}.decompose gives {got}, but its specs are {expected}")
    # A view of an input starts from that input's root, so the search stops there too.
    known = [*inputs, *(value.root for value in inputs)]
    parts = [op for op in ops_behind(outputs, known) if op.serial > began]
    mapping: dict[Value, Value] = {}
    copy_ops(parts, mapping, lambda op, operands: expand(op.primitive, operands, implements))
    return [mapping.get(value, value) for value in outputs]


def _may_decompose(primitive: Primitive) -> bool:
    return type(primitive).decompose is not Primitive.decompose
