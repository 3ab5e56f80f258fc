"""What a training step ran, kept so that a failure can be looked into without calling `forward` again."""

from typing import NamedTuple

from dlcore.backends.base import Buffer
from dlcore.ir.graph import Op, Program, Value
from dlcore.program.finite_check import Write
from dlcore.program.storage import Storage


class Anatomy(NamedTuple):
    """A program as it was recorded, before fusion."""

    program: Program
    layers: dict[Op, tuple[str, str]]  # path and description
    watched: list[Value]  # what its checks require to be finite
    state: list[Write]  # the writes that must be finite


class Executed(NamedTuple):
    anatomy: Anatomy
    inputs: list[Storage]
    numbers: list[float]
    outputs: list[Buffer]


type Journal = list[Executed]
