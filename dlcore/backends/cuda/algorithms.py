"""Chooses the algorithm of each matrix product and convolution."""

from typing import Any

from dlcore.backends.cuda.rules.direct import Directly
from dlcore.backends.cuda.rules.implicit_gemm import ByImplicitGemm
from dlcore.backends.cuda.rules.patches import ByPatches, is_pointwise
from dlcore.backends.cuda.rules.products import Algorithm, Multiply
from dlcore.backends.cuda.rules.winograd import ByWinograd
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32


def algorithm_for(op: Any, precision: str) -> Algorithm:
    """From the shape alone, so that every run chooses alike. Only images are stored as bfloat16."""
    is_narrow = precision == "bfloat16" and isinstance(op, p.Conv | p.ConvInputGrad)
    kind: type[Algorithm] = ByPatches
    if isinstance(op, p.MatMul):
        kind = Multiply
    elif is_pointwise(op.conv) and op.conv.groups == 1:
        kind = ByPatches
    elif ByImplicitGemm.suits(op, precision):
        kind = ByImplicitGemm
    elif Directly.suits(op):
        kind = Directly
    elif ByWinograd.suits(op, precision):
        kind = ByWinograd
    return kind(op, precision, BFLOAT16 if is_narrow else FLOAT32)
