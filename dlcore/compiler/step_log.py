"""Logs what a training step ran, so that a failure can be diagnosed without calling `forward` again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlcore.backends.base import Buffer
from dlcore.compiler.finite_check import StateName, Write
from dlcore.compiler.inline import Inlined
from dlcore.compiler.storage import Storage
from dlcore.ir.graph import Op, Program, Value

# State that must stay finite, with the slots of its old and new contents.
type StateSlots = tuple[StateName, int, int]


def state_writes(graph: Inlined, state: Sequence[StateSlots]) -> list[Write]:
    return [Write(name, graph.values[old], graph.values[new]) for name, old, new in state]


class DebugInfo(NamedTuple):
    """Holds a program as it was traced, before fusion."""

    program: Program
    layers: dict[Op, tuple[str, str]]  # path and description
    watched: list[Value]  # what its checks require to be finite
    state: list[Write]  # the writes that must be finite

    @staticmethod
    def of(program: Program, graph: Inlined, state: Sequence[StateSlots]) -> "DebugInfo":
        watched = [value for check in graph.checks for value in check.watched]
        return DebugInfo(program, graph.layers, watched, state_writes(graph, state))


class Executed(NamedTuple):
    debug_info: Callable[[], DebugInfo]  # Lazy, so that an unfused run is inlined only after a failure.
    inputs: list[Storage]
    scalars: list[float]
    outputs: list[Buffer]


type StepLog = list[Executed]
