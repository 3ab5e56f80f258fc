"""Defines the scan primitive: running sums, products, maxima and linear recurrences."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import add, mul
from typing import Literal

from dlcore.ir import build
from dlcore.ir.derivatives import Grads, vjp
from dlcore.ir.formula import where
from dlcore.ir.graph import Op, Primitive, Spec, Value
from dlcore.ir.primitives import Concat, Slice

type ScanKind = Literal["sum", "product", "max", "linear"]

# For each kind of one operand: how two totals combine, and the total of no elements.
_MONOIDS = {"sum": (add, 0), "product": (mul, 1), "max": (lambda a, b: where((a > b) | (a != a), a, b), -inf)}


@dataclass(frozen=True)
class Scan(Primitive):
    """Accumulates x[outer, along, inner] along its middle axis, from the end if `reverse`.

    "linear" also takes factors of the same shape, and gives `y[i] = x[i] + factors[i] * y[i - 1]`. It
    ignores the first factor. "max" is NaN from the first NaN on, and has no gradient: it is for shifts that
    cancel. "sum" and "product" take int64 as well as floats. Kernels accumulate floats in float64.
    """

    kind: ScanKind
    reverse: bool = False

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [inputs[0].spec]

    def decompose(self, *inputs: Value) -> Sequence[Value]:
        """Doubles the stretch that each total covers, in log2(along) rounds (Hillis and Steele's scan)."""
        y, factors = inputs[0], inputs[-1]
        if self.kind == "linear":
            factors = self.delayed(Scan("linear", not self.reverse).delayed(factors, 0), 0)  # Zero the first.
        for round in range(max(y.shape[1] - 1, 0).bit_length()):
            if self.kind == "linear":
                y = build.elementwise(lambda y, a, old: y + a * old, y, factors, self.delayed(y, 0, 2**round))
                factors = build.elementwise(mul, factors, self.delayed(factors, 0, 2**round))
            else:
                combine, identity = _MONOIDS[self.kind]
                y = build.elementwise(combine, self.delayed(y, identity, 2**round), y)
        return [y]

    def delayed(self, x: Value, fill: float, distance: int = 1) -> Value:
        """Moves `x` along in the direction of the scan, and fills the places that this leaves empty."""
        outer, along, inner = x.shape
        distance = min(distance, along)
        start = build.full((outer, distance, inner), fill, x.dtype)
        rest = Slice((0, distance * self.reverse, 0), (1, 1, 1), (outer, along - distance, inner))(x)
        return Concat(1)(rest, start) if self.reverse else Concat(1)(start, rest)


@vjp.register
def _scan(primitive: Scan, op: Op, grad: Value) -> Grads:
    """Scans the gradient the other way. Nothing is divided, so zeros in a product need no special case."""
    if primitive.kind == "max":
        return []
    if primitive.kind == "sum":
        return [Scan("sum", not primitive.reverse)(grad)]
    back, (y,) = Scan("linear", not primitive.reverse), op.outputs
    totals = back(grad, back.delayed(op.inputs[-1], 0))
    if primitive.kind == "product":
        return [build.elementwise(mul, totals, primitive.delayed(y, 1))]
    return [totals, build.elementwise(mul, totals, primitive.delayed(y, 0))]
