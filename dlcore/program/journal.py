"""What a training step ran, kept so that a failure can be looked into without calling `forward` again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlcore.backends.base import Buffer
from dlcore.ir.graph import Op, Program, Value
from dlcore.program.finite_check import StateName, Write
from dlcore.program.splice import Spliced
from dlcore.program.storage import Storage

# State that must stay finite, with the slots of its old and new contents.
type StateSlots = tuple[StateName, int, int]


def state_writes(graph: Spliced, state: Sequence[StateSlots]) -> list[Write]:
    return [Write(name, graph.values[old], graph.values[new]) for name, old, new in state]


class Anatomy(NamedTuple):
    """A program as it was recorded, before fusion."""

    program: Program
    layers: dict[Op, tuple[str, str]]  # path and description
    watched: list[Value]  # what its checks require to be finite
    state: list[Write]  # the writes that must be finite

    @staticmethod
    def of(program: Program, graph: Spliced, state: Sequence[StateSlots]) -> "Anatomy":
        watched = [value for check in graph.checks for value in check.watched]
        return Anatomy(program, graph.layers, watched, state_writes(graph, state))


class Executed(NamedTuple):
    anatomy: Callable[[], Anatomy]  # What ran unfused is joined only if it has to be explained.
    inputs: list[Storage]
    numbers: list[float]
    outputs: list[Buffer]


type Journal = list[Executed]
