"""Chooses the algorithm of each matrix product and convolution."""

from collections.abc import Callable, Iterator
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

# Given a pass of convolution, the precision and the result's dtype: cuDNN's algorithm, if it has one.
type Library = Callable[[Any, str, str], Algorithm | None]

# A layer is wide if each group has this many channels on both sides.
_WIDE = 64


def candidates(
    op: Any,
    precision: str,
    capability: Version = TENSOR_CORE_CAPABILITY,
    wants_moments: bool = False,
    library: Library | None = None,
) -> Iterator[Algorithm]:
    """Yields the algorithms that can compute `op`, the preferred first and the general path last.

    The order depends on the shape and the architecture alone, so that every run chooses alike. Only images
    are stored as bfloat16. `wants_moments` says that batch norm reads the result.
    """
    is_narrow = precision == "bfloat16" and isinstance(op, p.Conv | p.ConvInputGrad)
    settings = op, precision, BFLOAT16 if is_narrow else FLOAT32
    if isinstance(op, p.MatMul):
        yield CublasMatMul(*settings)
        return
    conv = op.conv
    if not (is_pointwise(conv) and conv.groups == 1):
        is_wide = min(conv.in_channels, conv.out_channels) >= _WIDE * conv.groups
        if library and is_wide and (offered := library(*settings)):
            yield offered
        if ImplicitGemmConv.suits(op, precision):
            yield ImplicitGemmConv(*settings, tile_for(problem_of(op), capability), wants_moments)
        if DirectConv.suits(op):
            yield DirectConv(*settings)
        if WinogradConv.suits(op, precision):
            yield WinogradConv(*settings)
    yield Im2col(*settings)


def algorithm_for(
    op: Any, precision: str, capability: Version = TENSOR_CORE_CAPABILITY, wants_moments: bool = False
) -> Algorithm:
    """Returns the preferred algorithm among dlcore's own."""
    return next(candidates(op, precision, capability, wants_moments))
