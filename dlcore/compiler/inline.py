"""Joins recorded calls into one graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dlcore.compiler.op_graph import Check
from dlcore.compiler.storage import Scalar
from dlcore.ir import build
from dlcore.ir.graph import Op, Value
from dlcore.ir.rewrite import copy_ops

# Maps modules to their (path, description).
type Describe = Callable[[Sequence[Any]], list[tuple[str, str]]]


class Recording(NamedTuple):
    calls: list[tuple[Any, ...]]  # an op graph, then the slots of its inputs
    # Each call's scalars and module. A backward call shares its forward call's list of scalars.
    details: list[tuple[list[Scalar], Any]]
    describe: Describe


class Inlined(NamedTuple):
    values: dict[int, Value]  # by slot
    scalars: dict[Value, Scalar]
    checks: list[Check]
    layers: dict[Op, tuple[str, str]]


def inline(inputs: list[Value], recording: Recording, deferred_start: int) -> Inlined:
    """Inlines the recorded calls into one graph.

    Calls from `deferred_start` on are deferred work, which later runs do not trace again, so their own
    scalars would go stale. A backward call among them reads the scalars of its forward call instead.
    """
    graph = Inlined({~position: value for position, value in enumerate(inputs)}, {}, [], {})
    recorded_anew: dict[int, list[Value]] = {}
    owners = {id(owner): owner for _, owner in recording.details}
    layers = dict(zip(owners, recording.describe(list(owners.values())), strict=True))
    for place, (op_graph, *slots) in enumerate(recording.calls):
        scalars, owner = recording.details[place]
        program, layer = op_graph.program, layers[id(owner)]
        mapped = recorded_anew.get(id(scalars)) if place >= deferred_start else None
        if mapped is None:
            mapped = [Value(number.spec) for number in program.scalars]
            graph.scalars.update(zip(mapped, scalars, strict=True))
            if place < deferred_start:
                recorded_anew[id(scalars)] = mapped
        mapping = dict(zip(program.scalars, mapped, strict=True))
        for value, slot in zip(program.inputs, slots, strict=True):
            mapping[value] = build.view(graph.values[slot], value.shape)
        copy_ops(program.ops, mapping, origin=layer[0])
        graph.layers.update((made, layer) for op in program.ops if (made := mapping[op.outputs[0]].producer))
        for output in op_graph.outputs:
            graph.values[len(graph.values) - len(inputs)] = mapping.get(output, output)
        for check in op_graph.checks:
            detail = mapping.get(check.detail, check.detail)
            watched = tuple(mapping[value] for value in check.watched)
            graph.checks.append(
                check._replace(failed=mapping[check.failed], detail=detail, layer=layer, watched=watched)
            )
    return graph
