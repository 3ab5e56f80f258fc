"""Chooses the algorithm of each matrix product and convolution."""

from typing import Any

from dlcore.backends.cuda.lowering.direct import DirectConv
from dlcore.backends.cuda.lowering.gemm import Algorithm, CublasMatMul
from dlcore.backends.cuda.lowering.im2col import Im2col, is_pointwise
from dlcore.backends.cuda.lowering.implicit_gemm import ImplicitGemmConv, problem_of
from dlcore.backends.cuda.lowering.tiles import tile_for
from dlcore.backends.cuda.lowering.winograd import WinogradConv
from dlcore.backends.cuda.target import TENSOR_CORE_CAPABILITY, Version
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
        return CublasMatMul(*settings)
    if is_pointwise(op.conv) and op.conv.groups == 1:
        return Im2col(*settings)
    if ImplicitGemmConv.suits(op, precision):
        return ImplicitGemmConv(*settings, tile_for(problem_of(op), capability), wants_moments)
    if DirectConv.suits(op):
        return DirectConv(*settings)
    return WinogradConv(*settings) if WinogradConv.suits(op, precision) else Im2col(*settings)
