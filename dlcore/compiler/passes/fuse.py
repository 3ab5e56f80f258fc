"""Fuses elementwise operations, so that values pass between them in registers and not through memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dlcore.backends.base import Backend
from dlcore.ir import build, layout
from dlcore.ir.dtypes import FLOATS
from dlcore.ir.formula import Formula
from dlcore.ir.graph import Op, Program, Value
from dlcore.ir.primitives import Elementwise, Reduce
from dlcore.ir.rewrite import rewrite

# Past these a kernel runs out of registers, and a long chain would make one huge kernel.
MAX_INPUTS = 20
MAX_STEPS = 96
# The most steps to recompute in order to save one pass over memory, which costs about as much.
MAX_REPEATED_STEPS = 24


def fuse(program: Program, backend: Backend) -> Program:
    # The rewrite makes a private copy of the graph, which the passes below change in place.
    program = rewrite(program, lambda op, inputs: _place_sums(op, inputs, backend))
    graph = _FusionGraph(program)
    for op in program.ops:
        graph.merge_into_only_user(op)
    for op in reversed(program.ops):
        graph.repeat_where_cheaper(op)
        graph.drop_unused_results(op)
    for op in program.ops:
        graph.merge_into_only_user(op)
    return Program(program.inputs, program.scalars, program.outputs, program.writes)


def _place_sums(op: Op, inputs: list[Value], backend: Backend) -> Sequence[Value] | None:
    """Makes a sum part of an `Elementwise` where the backend can do that, and a `Reduce` elsewhere."""
    primitive = op.primitive
    if isinstance(primitive, Reduce) and primitive.kind == "sum":
        formula, shape, axes = Formula.trace(lambda x: x, [inputs[0].dtype]), inputs[0].shape, primitive.axes
    elif isinstance(primitive, Elementwise) and primitive.sum_axes:
        formula, shape, axes = primitive.formula, primitive.shape, primitive.sum_axes
    else:
        return None
    runs = layout.adjacent_runs(shape, axes)
    fusable = runs and 0 not in shape and all(dtype in FLOATS for dtype in formula.result_dtypes)
    if fusable and backend.fuses_sum(shape, runs[0]):
        return [
            build.reduce("sum", part, axes)
            for part in Op(Elementwise(formula, shape, runs[0]), inputs).outputs
        ]
    if isinstance(primitive, Reduce):
        return None
    return [build.reduce("sum", term, axes) for term in Op(Elementwise(formula, shape), inputs).outputs]


def _full_inputs(op: Op) -> set[Value]:
    """Returns the inputs of an `Elementwise` that are not broadcast, and so cost a pass over memory."""
    return {value for value in op.inputs if value.shape == op.primitive.shape}


class _FusionGraph:
    def __init__(self, program: Program) -> None:
        self.readers = program.users()
        self.results = set(program.results)

    def users(self, op: Op) -> list[Op]:
        return list(dict.fromkeys(user for value in op.outputs for user in self.readers[value]))

    def hosts(self, op: Op) -> list[Op]:
        """Returns the users that could compute `op` themselves."""
        if not isinstance(op.primitive, Elementwise) or op.primitive.sum_axes:
            return []
        return [
            user
            for user in self.users(op)
            if isinstance(user.primitive, Elementwise)
            and user.primitive.shape == op.primitive.shape
            and len({*op.inputs, *user.inputs} - {*op.outputs}) <= MAX_INPUTS
            and len(op.primitive.formula.steps) + len(user.primitive.formula.steps) <= MAX_STEPS
        ]

    def can_vanish(self, op: Op, hosts: list[Op]) -> bool:
        return len(hosts) == len(self.users(op)) and self.results.isdisjoint(op.outputs)

    def merge_into_only_user(self, op: Op) -> None:
        hosts = self.hosts(op)
        if len(hosts) == 1 and self.can_vanish(op, hosts):
            self.inline(op, hosts[0])
            self.drop_unused_results(op)

    def repeat_where_cheaper(self, op: Op) -> None:
        """Rematerialises `op` in its users, where that moves no more memory than storing it would."""
        hosts = self.hosts(op)
        if not hosts or op.primitive.formula.cost > MAX_REPEATED_STEPS:
            return
        extra_reads = [len(_full_inputs(op) - set(host.inputs)) for host in hosts]
        stored_passes = len(_full_inputs(op)) + len(hosts)
        everywhere = self.can_vanish(op, hosts) and sum(extra_reads) <= stored_passes
        for host, reads in zip(hosts, extra_reads, strict=True):
            if everywhere or reads == 0:
                self.inline(op, host)

    def drop_unused_results(self, op: Op) -> None:
        wanted = [i for i, value in enumerate(op.outputs) if self.readers[value] or value in self.results]
        if not wanted:
            self.set_inputs(op, [])
        elif isinstance(op.primitive, Elementwise) and len(wanted) < len(op.outputs):
            formula = op.primitive.formula
            op.outputs = tuple(op.outputs[i] for i in wanted)
            self.set_formula(op, lambda *exprs: [formula(*exprs)[i] for i in wanted], op.inputs)

    def inline(self, op: Op, host: Op) -> None:
        inner, outer = op.primitive.formula, host.primitive.formula
        inputs = [value for value in (*op.inputs, *host.inputs) if value.producer is not op]

        def composed(*exprs: Any) -> Any:
            known = dict(zip(inputs, exprs, strict=True))
            known.update(zip(op.outputs, inner(*map(known.get, op.inputs)), strict=True))
            return outer(*map(known.get, host.inputs))

        self.set_formula(host, composed, inputs)

    def set_formula(self, op: Op, function: Any, inputs: Sequence[Value]) -> None:
        formula, used = build.without_spare_inputs(Formula.trace(function, [x.dtype for x in inputs]), inputs)
        op.primitive = replace(op.primitive, formula=formula)
        self.set_inputs(op, used)

    def set_inputs(self, op: Op, inputs: list[Value]) -> None:
        for value in dict.fromkeys(op.inputs):
            self.readers[value].remove(op)
        op.inputs = tuple(inputs)
        for value in inputs:
            self.readers[value].append(op)
