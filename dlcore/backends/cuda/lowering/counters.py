"""Lets a step's counters change in the launch that updates the weights."""

from dlcore.ir import build
from dlcore.ir import primitives as p
from dlcore.ir.graph import Op, Program, Value
from dlcore.ir.rewrite import copy_ops

_FEWEST_OPS = 12  # as for merging, without which this saves nothing


def _is_map(op: Op | None) -> bool:
    return op is not None and isinstance(op.primitive, p.Elementwise) and not op.primitive.sum_axes


def read_counters_first(program: Program) -> Program:
    """Returns a fused program that copies each counter's old value first, and not its new value last.

    The update reads the old value, so a last copy would have to wait for it, in a launch of its own.
    """
    results, sources = set(program.results), {}
    for target, new in program.writes.items():
        op = new.producer
        if target.size == 1 and op and _is_map(op) and len(op.primitive.formula.steps) == len(op.inputs) == 1:
            (source,) = op.inputs
            if source.spec == target.spec and _is_map(source.producer) and source not in results:
                sources[target] = source
                results.add(source)
    if not sources or len(program.ops) < _FEWEST_OPS:
        return program
    mapping: dict[Value, Value] = {target: build.copy(target) for target in sources}
    copy_ops(program.ops, mapping)
    writes = {target: mapping[sources.get(target, new)] for target, new in program.writes.items()}
    return Program(program.inputs, program.scalars, [mapping[y] for y in program.outputs], writes)
