"""The scan primitive: running sums, products, maxima and linear recurrences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dlcore.ir.graph import Primitive, Spec, Value

type ScanKind = Literal["sum", "product", "max", "linear"]


@dataclass(frozen=True)
class Scan(Primitive):
    """x[outer, along, inner] -> y, accumulated along the middle axis, from its end if `reverse`.

    "linear" also takes factors of the same shape, and gives `y[i] = x[i] + factors[i] * y[i - 1]`. It
    ignores the first factor. "max" is NaN from the first NaN on. "sum" and "product" take int64 as well as
    floats. Floats accumulate in float64.
    """

    kind: ScanKind
    reverse: bool = False

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return [inputs[0].spec]
