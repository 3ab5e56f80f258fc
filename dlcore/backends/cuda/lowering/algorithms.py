"""Chooses the algorithm of each matrix product and convolution."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dlcore.backends.cuda.lowering.direct import DirectConv
from dlcore.backends.cuda.lowering.gemm import Algorithm, CublasMatMul
from dlcore.backends.cuda.lowering.im2col import Im2col, is_pointwise
from dlcore.backends.cuda.lowering.implicit_gemm import ImplicitGemmConv, problem_of
from dlcore.backends.cuda.lowering.small_gemm import SmallMatMul
from dlcore.backends.cuda.lowering.tiles import tile_for, tiles_to_time
from dlcore.backends.cuda.lowering.timings import ConvPass, Timings, committed_timings, label_of
from dlcore.backends.cuda.lowering.winograd import WinogradConv
from dlcore.backends.cuda.target import TENSOR_CORE_CAPABILITY, Version
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32

# Given a pass of convolution, the precision and the result's dtype: cuDNN's algorithm, if it has one.
type Library = Callable[[Any, str, str], Algorithm | None]

# A layer is wide if each group has this many channels on both sides.
_WIDE = 64


def _settings(layer: ConvPass) -> tuple[Any, str, str]:
    """Only images are stored as bfloat16."""
    is_narrow = layer.precision == "bfloat16" and isinstance(layer.op, p.Conv | p.ConvInputGrad)
    return layer.op, layer.precision, BFLOAT16 if is_narrow else FLOAT32


def _own(layer: ConvPass, capability: Version) -> Iterator[Algorithm]:
    """Yields dlcore's own algorithms for a convolution, the likely fastest first and im2col last."""
    (op, precision, dtype) = settings = _settings(layer)
    if not _is_one_product(op):
        if ImplicitGemmConv.suits(op, precision):
            tile = tile_for(problem_of(op, precision), capability)
            yield ImplicitGemmConv(*settings, tile, layer.wants_moments and dtype == BFLOAT16)
        if DirectConv.suits(op):
            yield DirectConv(*settings)
        if WinogradConv.suits(op, precision):
            yield WinogradConv(*settings)
    yield Im2col(*settings)


def _is_one_product(op: Any) -> bool:
    return is_pointwise(op.conv) and op.conv.groups == 1


def _prefers_library(layer: ConvPass) -> bool:
    """cuDNN takes the wide layers, but for bfloat16 weight gradients, which it would sum at tf32's rate."""
    op, conv = layer.op, layer.op.conv
    if _is_one_product(op) or (isinstance(op, p.ConvWeightGrad) and layer.precision == "bfloat16"):
        return False
    return min(conv.in_channels, conv.out_channels) >= _WIDE * conv.groups


def alternatives(layer: ConvPass, capability: Version, library: Library | None = None) -> list[Algorithm]:
    """Returns every algorithm that is worth timing for a pass of convolution."""
    found: list[Algorithm] = []
    for how in _own(layer, capability):
        if isinstance(how, ImplicitGemmConv):
            tiles = tiles_to_time(problem_of(how.op, how.precision), capability)
            found += [replace(how, tile=tile) for tile in tiles]
        else:
            found.append(how)
    offered = library and library(*_settings(layer))
    return [*found, offered] if offered else found


def candidates(
    layer: ConvPass, capability: Version, library: Library | None = None, tuned: Timings | None = None
) -> Iterator[Algorithm]:
    """Yields the algorithms that can compute a convolution or a product, the preferred first.

    The order is that of the user's `tuned` timings, or else of the committed ones, or else of a rule on
    shapes. Nothing is timed here, so every run chooses alike.
    """
    if isinstance(layer.op, p.MatMul):
        if SmallMatMul.suits(layer.op, layer.precision):
            yield SmallMatMul(*_settings(layer))
        yield CublasMatMul(*_settings(layer))
        return
    if times := (tuned or {}).get(layer.key) or committed_timings(capability).get(layer.key):
        own = {label_of(how): how for how in alternatives(layer, capability)}
        for label in sorted(times, key=times.__getitem__):
            how = own.get(label) or (library and library(*_settings(layer)))
            if how and label_of(how) == label:
                yield how
    elif library and _prefers_library(layer) and (offered := library(*_settings(layer))):
        yield offered
    yield from _own(layer, capability)


def algorithm_for(
    op: Any, precision: str, capability: Version = TENSOR_CORE_CAPABILITY, wants_moments: bool = False
) -> Algorithm:
    """Returns the preferred one of dlcore's own algorithms, on a machine that has not been tuned."""
    return next(candidates(ConvPass(op, precision, wants_moments), capability))
