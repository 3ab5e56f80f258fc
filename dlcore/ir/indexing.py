"""Defines the primitives that scatter and sort. They work on a batch of independent tables or rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dlcore.errors import GradientError
from dlcore.ir import build
from dlcore.ir.derivatives import Grads, vjp
from dlcore.ir.dtypes import INT64
from dlcore.ir.formula import where
from dlcore.ir.graph import Op, Primitive, Spec, Value
from dlcore.ir.primitives import Gather

type ScatterKind = Literal["set", "add", "multiply"]


@dataclass(frozen=True)
class Scatter(Primitive):
    """Scatters rows: (tables[batch, rows, width], source[batch, n, width], int64 index[batch, n]) -> tables.

    Each row of the source replaces the row that its index names, or is added to it or multiplied into it.
    That happens in order, so with "set" the last of equal indices wins. An index out of range does nothing.
    "set" takes any type, and the others take floats or int64.
    """

    kind: ScatterKind

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [inputs[0].spec]


@vjp.register
def _scatter(primitive: Scatter, op: Op, grad: Value) -> Grads:
    """As in PyTorch, a row that a later one overwrites still gets the gradient of its place."""
    if primitive.kind == "multiply":
        raise GradientError('a scatter with reduce="multiply" has no derivative: detach() its inputs')
    _, source, index = op.inputs
    batch, rows, width = grad.shape
    places = build.elementwise(
        lambda i, table, rows: where((i >= 0) & (i < rows), table * rows + i, -1),
        *(index, build.positions(index.shape, 0), build.scalar(rows, INT64)),
    )
    picked = Gather()(build.reshape(grad, (batch * rows, width)), build.reshape(places, (index.size,)))
    kept = (
        grad if primitive.kind == "add" else primitive(grad, build.full(source.shape, 0, grad.dtype), index)
    )
    return [kept, build.reshape(picked, source.shape)]


@dataclass(frozen=True)
class Argsort(Primitive):
    """Sorts each row of (floats or int64)[rows, n], and returns the first `count` indices as int64.

    The sort is stable in both directions. NaN is above every number, and -0.0 equals 0.0.
    """

    descending: bool
    count: int

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [Spec((inputs[0].shape[0], self.count), INT64)]
