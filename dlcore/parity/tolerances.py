"""How far a correct float32 kernel may be from the reference, relative to the reference's norm."""

from dlcore.ir import primitives as p
from dlcore.ir.dtypes import FLOATS
from dlcore.ir.graph import Primitive, Value
from dlcore.ir.resampling import Resample

POINTWISE = 4e-6  # about 32 units in the last place, for a chain of steps and approximate functions
SUMS = 1e-4  # long sums in any order, and Winograd's transforms
EXACT = 0.0


def is_sum(primitive: Primitive) -> bool:
    if isinstance(primitive, p.Elementwise):
        return bool(primitive.sum_axes)
    return isinstance(primitive, p.Reduce) and primitive.kind == "sum"


def tolerance_of(primitive: Primitive, result: Value) -> float:
    only_selects = isinstance(primitive, p.Copy | p.Gather | p.MaxPool | p.Random | p.Reduce)
    if result.dtype not in FLOATS or (only_selects and not is_sum(primitive)):
        return EXACT
    return POINTWISE if isinstance(primitive, p.Elementwise | Resample) and not is_sum(primitive) else SUMS
