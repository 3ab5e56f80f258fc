"""How far a correct kernel may be from the reference, relative to the reference's norm.

Narrow floats have the tolerances of float32, in which their arithmetic is done: the reference rounds where
the device does, and `slack` excuses the few elements that lie halfway.
"""

from dlcore.ir import primitives as p
from dlcore.ir.attention import Attention, AttentionGrad
from dlcore.ir.dtypes import BFLOAT16, FLOATS
from dlcore.ir.graph import Primitive, Value
from dlcore.ir.resampling import Resample

POINTWISE = 4e-6  # about 32 units in the last place, for a chain of steps and approximate functions
SUMS = 1e-4  # long sums in any order, and Winograd's transforms
EXACT = 0.0
# The gradient of im2col rounds each tap's term to bfloat16 before it adds them up. That, and the rounding of
# the sum on each side, each give a relative error of at most 2**-8, and less than half of it on average.
ROUNDED_TERMS = 2.0**-7
# In tf32 a device may round each factor to 10 bits of fraction, or cut it there, or leave it. Each of a
# term's two factors then moves by less than 2**-10 of itself.
ROUNDED_FACTORS = 2.0**-9


def is_sum(primitive: Primitive) -> bool:
    if isinstance(primitive, p.Elementwise):
        return bool(primitive.sum_axes)
    return isinstance(primitive, p.Reduce) and primitive.kind == "sum"


def tolerance_of(primitive: Primitive, result: Value) -> float:
    only_selects = isinstance(primitive, p.Copy | p.Gather | p.MaxPool | p.Random | p.Reduce)
    if result.dtype not in FLOATS or (only_selects and not is_sum(primitive)):
        return EXACT
    if isinstance(primitive, p.ConvInputGrad) and result.dtype == BFLOAT16:
        return ROUNDED_TERMS
    attention = primitive.attention if isinstance(primitive, AttentionGrad) else primitive
    if isinstance(attention, Attention) and attention.is_bfloat16:  # A kernel may round weights and results.
        return ROUNDED_TERMS
    return POINTWISE if isinstance(primitive, p.Elementwise | Resample) and not is_sum(primitive) else SUMS
