"""Converts vectors between float32 and the narrow floats, which registers hold as 16-bit integers.

Integer arithmetic does the work, so every processor gives the same bits. Rounding is to the nearest, with
ties to even. Subnormal numbers, infinities and NaN are kept.
"""

from typing import Any

from llvmlite import ir

from dlcore.backends.cpu.target import LANES
from dlcore.ir.dtypes import BFLOAT16

_HALVES, _WORDS, _FLOATS = (
    ir.VectorType(kind, LANES) for kind in (ir.IntType(16), ir.IntType(32), ir.FloatType())
)
_INFINITY = 0x7F800000
_EXPONENT_GAP = (127 - 15) << 23  # between the biases of float32 and float16


def _words(number: int) -> Any:
    return _WORDS([number] * LANES)


def _is_below(builder: ir.IRBuilder, x: Any, limit: int) -> Any:
    return builder.icmp_signed("<", x, _words(limit))


def _shifted_to_nearest(builder: ir.IRBuilder, x: Any, places: int) -> Any:
    is_odd = builder.and_(builder.lshr(x, _words(places)), _words(1))
    return builder.lshr(builder.add(builder.add(x, is_odd), _words(2 ** (places - 1) - 1)), _words(places))


def widened(builder: ir.IRBuilder, x: Any, dtype: str) -> Any:
    """Returns the float32 vector that has the values of `x`, a vector of `dtype`."""
    bits = builder.zext(x, _WORDS)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(bits, _words(16)), _FLOATS)
    magnitude = builder.and_(bits, _words(0x7FFF))
    gap = builder.select(
        _is_below(builder, magnitude, 0x7C00), _words(_EXPONENT_GAP), _words(2 * _EXPONENT_GAP)
    )
    normal = builder.add(builder.shl(magnitude, _words(13)), gap)
    subnormal = builder.fmul(builder.sitofp(magnitude, _FLOATS), _FLOATS([2.0**-24] * LANES))
    result = builder.select(_is_below(builder, magnitude, 0x400), builder.bitcast(subnormal, _WORDS), normal)
    return builder.bitcast(
        builder.or_(result, builder.shl(builder.xor(bits, magnitude), _words(16))), _FLOATS
    )


def rounded(builder: ir.IRBuilder, x: Any, dtype: str) -> Any:
    """Returns the vector of `dtype` that is nearest to the float32 vector `x`."""
    bits = builder.bitcast(x, _WORDS)
    magnitude = builder.and_(bits, _words(0x7FFFFFFF))
    if dtype == BFLOAT16:
        result = _shifted_to_nearest(builder, magnitude, 16)
    else:
        normal = _shifted_to_nearest(builder, builder.sub(magnitude, _words(_EXPONENT_GAP)), 13)
        # The floats above 0.5 are as far apart as the subnormal float16 numbers.
        above_half = builder.fadd(builder.bitcast(magnitude, _FLOATS), _FLOATS([0.5] * LANES))
        subnormal = builder.sub(builder.bitcast(above_half, _WORDS), _words(0x3F000000))
        result = builder.select(_is_below(builder, magnitude, 0x38800000), subnormal, normal)
        result = builder.select(_is_below(builder, magnitude, 0x47800000), result, _words(0x7C00))
    result = builder.select(_is_below(builder, magnitude, _INFINITY + 1), result, _words(0x7FFF))
    return builder.trunc(builder.or_(result, builder.lshr(builder.xor(bits, magnitude), _words(16))), _HALVES)
