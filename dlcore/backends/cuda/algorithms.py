"""Chooses the algorithm of each matrix product and convolution."""

from typing import Any

from dlcore.backends.cuda.driver import TENSOR_CORE_CAPABILITY, Version
from dlcore.backends.cuda.rules.direct import Directly
from dlcore.backends.cuda.rules.implicit_gemm import ByImplicitGemm, problem_of
from dlcore.backends.cuda.rules.patches import ByPatches, is_pointwise
from dlcore.backends.cuda.rules.products import Algorithm, Multiply
from dlcore.backends.cuda.rules.winograd import ByWinograd
from dlcore.backends.cuda.tiles import tile_for
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32


def algorithm_for(
    op: Any, precision: str, capability: Version = TENSOR_CORE_CAPABILITY, wants_moments: bool = False
) -> Algorithm:
    """Chooses from the shape and the architecture, so that every run chooses alike.

    Only images are stored as bfloat16. `wants_moments` says that batch norm reads the result.
    """
    is_narrow = precision == "bfloat16" and isinstance(op, p.Conv | p.ConvInputGrad)
    settings = op, precision, BFLOAT16 if is_narrow else FLOAT32
    if isinstance(op, p.MatMul):
        return Multiply(*settings)
    if is_pointwise(op.conv) and op.conv.groups == 1:
        return ByPatches(*settings)
    if ByImplicitGemm.suits(op, precision):
        return ByImplicitGemm(*settings, tile_for(problem_of(op), capability), wants_moments)
    if Directly.suits(op):
        return Directly(*settings)
    return ByWinograd(*settings) if ByWinograd.suits(op, precision) else ByPatches(*settings)
