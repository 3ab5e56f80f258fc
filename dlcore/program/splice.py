"""Joins recorded calls into one graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dlcore.ir import build
from dlcore.ir.graph import Op, Value
from dlcore.ir.rewrite import copy_ops
from dlcore.program.routine import Check
from dlcore.program.storage import Number

# Gives the path and the description of each of some modules.
type Describe = Callable[[Sequence[Any]], list[tuple[str, str]]]


class Recording(NamedTuple):
    calls: list[tuple[Any, ...]]  # a routine, then the slots of its inputs
    # Each call's numbers and module. A backward call has the very list that its forward call had.
    details: list[tuple[list[Number], Any]]
    describe: Describe


class Spliced(NamedTuple):
    values: dict[int, Value]  # by slot
    numbers: dict[Value, Number]
    checks: list[Check]
    layers: dict[Op, tuple[str, str]]


def splice(inputs: list[Value], recording: Recording, tail_start: int) -> Spliced:
    """The calls from `tail_start` on are not recorded again, so their own numbers would go stale.

    They read the numbers of the earlier call that they are the gradient of, if there is one.
    """
    graph = Spliced({~position: value for position, value in enumerate(inputs)}, {}, [], {})
    recorded_anew: dict[int, list[Value]] = {}
    owners = {id(owner): owner for _, owner in recording.details}
    layers = dict(zip(owners, recording.describe(list(owners.values())), strict=True))
    for place, (routine, *slots) in enumerate(recording.calls):
        numbers, owner = recording.details[place]
        program, layer = routine.program, layers[id(owner)]
        scalars = recorded_anew.get(id(numbers)) if place >= tail_start else None
        if scalars is None:
            scalars = [Value(number.spec) for number in program.numbers]
            graph.numbers.update(zip(scalars, numbers, strict=True))
            if place < tail_start:
                recorded_anew[id(numbers)] = scalars
        mapping = dict(zip(program.numbers, scalars, strict=True))
        for value, slot in zip(program.inputs, slots, strict=True):
            mapping[value] = build.view(graph.values[slot], value.shape)
        copy_ops(program.ops, mapping, origin=layer[0])
        graph.layers.update((made, layer) for op in program.ops if (made := mapping[op.outputs[0]].producer))
        for output in routine.outputs:
            graph.values[len(graph.values) - len(inputs)] = mapping.get(output, output)
        for check in routine.checks:
            detail = mapping.get(check.detail, check.detail)
            watched = tuple(mapping[value] for value in check.watched)
            graph.checks.append(
                check._replace(failed=mapping[check.failed], detail=detail, layer=layer, watched=watched)
            )
    return graph
