"""Defines values, the operations that make them, and programs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dlcore.context import context
from dlcore.errors import UsageError
from dlcore.ir.dtypes import ITEMSIZE
from dlcore.ir.layout import Shape

# Kernels may index with 32 bits.
MAX_ELEMENTS = 2**31 - 1


class Spec(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


def check_size(shape: Shape) -> None:
    if prod(shape) > MAX_ELEMENTS:
        raise UsageError(
            f"a tensor of shape {shape} has {prod(shape):,} elements, and the limit is {MAX_ELEMENTS:,}: "
            "use a smaller batch"
        )


class Value:
    """Represents an array in a program: an input, a constant, or the result of one operation."""

    __slots__ = ("constant", "dtype", "producer", "shape", "spec")

    def __init__(self, spec: Spec, producer: Op | None = None, constant: np.ndarray | None = None) -> None:
        check_size(spec.shape)
        self.spec, self.producer, self.constant = spec, producer, constant
        self.shape, self.dtype = spec

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def root(self) -> Value:
        """The value that owns this one's memory."""
        value = self
        while value.producer is not None and isinstance(value.producer.primitive, View):
            value = value.producer.inputs[0]
        return value

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Primitive:
    """Describes a kind of operation with its settings. Subclasses are frozen dataclasses."""

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        """Returns the outputs' shapes and dtypes. Inputs are valid here: `dlcore.ops` has checked them."""
        raise NotImplementedError

    def decompose(self, *inputs: Value) -> Sequence[Value] | None:
        """Builds the same outputs from simpler primitives, or returns None if there is no decomposition."""
        return None

    def __call__(self, *inputs: Value) -> Value:
        (output,) = Op(self, inputs).outputs
        return output


@dataclass(frozen=True)
class View(Primitive):
    """Gives the same memory another shape. It runs no kernel."""

    shape: Shape

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec(self.shape, inputs[0].dtype)]


class Op:
    """Applies a primitive to values. `origin` is the path of the module that asked for it."""

    __slots__ = ("inputs", "origin", "outputs", "primitive", "serial")
    next_serial = itertools.count().__next__

    def __init__(self, primitive: Primitive, inputs: Iterable[Value]) -> None:
        self.primitive: Any = primitive
        self.inputs = tuple(inputs)
        self.outputs = tuple(Value(spec, self) for spec in primitive.specs(*self.inputs))
        self.origin = context.origin
        self.serial = Op.next_serial()

    def __repr__(self) -> str:
        return f"{type(self.primitive).__name__}{list(self.inputs)} -> {list(self.outputs)}"


def ops_behind(values: Iterable[Value], known: Iterable[Value] = ()) -> list[Op]:
    """Returns the operations needed to compute `values` from `known`, in topological (creation) order."""
    found: set[Op] = set()
    pending, stops = list(values), set(known)
    while pending:
        value = pending.pop()
        if value.producer is not None and value not in stops and value.producer not in found:
            found.add(value.producer)
            pending.extend(value.producer.inputs)
    return sorted(found, key=lambda op: op.serial)


@dataclass
class Program:
    """Holds a flat list of operations, in topological order.

    `inputs` are buffers and `scalars` are Python numbers, both given anew on each run. Each of `outputs` gets
    a new buffer. `writes` maps an input to the value that replaces its contents. `precision` is the least
    that products and convolutions may use, which a backend reads when it lowers the program.

    What a backend receives is also in normal form:
    - the only values without a producer are the inputs and scalars;
    - outputs and written values are distinct, and none is a view or an input;
    - a written value comes from an `Elementwise` of its own shape, and no later operation reads the input
      that it replaces, so that `Elementwise` stores straight into the input's buffer.
    """

    inputs: list[Value]
    scalars: list[Value]
    outputs: list[Value]
    writes: dict[Value, Value] = field(default_factory=dict)
    precision: str = "float32"
    ops: list[Op] = field(init=False)

    def __post_init__(self) -> None:
        self.ops = ops_behind(self.results, self.inputs)

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.writes.values()]

    def __str__(self) -> str:
        """Prints one line for each operation. Values are numbered in order, starting with the inputs."""
        names: dict[Value, str] = {}

        def listed(values: Iterable[Value], with_types: bool = False) -> str:
            return ", ".join(names.setdefault(v, f"%{len(names)}") + f": {v}" * with_types for v in values)

        lines = [f"program({listed([*self.inputs, *self.scalars], True)})"]
        for op in self.ops:
            formula, inputs = getattr(op.primitive, "formula", None), listed(op.inputs)
            steps = f"<{' '.join(step.op for step in formula.steps if step.args)}>" if formula else ""
            lines.append(f"  {listed(op.outputs, True)} = {type(op.primitive).__name__}{steps}({inputs})")
        lines += [f"  {listed([target])} <- {listed([new])}" for target, new in self.writes.items()]
        return "\n".join([*lines, f"  return {listed(self.outputs)}"])

    def users(self) -> dict[Value, list[Op]]:
        """Returns the operations that read each value, in order, each named once."""
        users: dict[Value, list[Op]] = defaultdict(list)
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                users[value].append(op)
        return users
