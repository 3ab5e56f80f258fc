"""Computes cumulative sums and products along one dimension."""

from typing import Any

import numpy as np

from dlcore.ir import build
from dlcore.ir.dtypes import FLOAT32, FLOATS, INT64, promote
from dlcore.ir.formula import at_least, at_most, exp, log
from dlcore.ir.graph import Value
from dlcore.ir.scan import Scan, ScanKind
from dlcore.ops.conversion import dtype_name
from dlcore.ops.core import TensorBase, apply
from dlcore.ops.rules import Result, axis_of, expect_floats
from dlcore.ops.rules.indexing import around


def cumsum(input: TensorBase, dim: int, *, dtype: Any = None) -> Any:
    """Returns the running sums along `dim`, after a cast to `dtype`. Without one, integers give int64."""
    return apply(_accumulate, (input,), ("sum", dim, None if dtype is None else dtype_name(dtype)))


def cumprod(input: TensorBase, dim: int, *, dtype: Any = None) -> Any:
    """Returns the running products along `dim`, after a cast to `dtype`. Without one, integers give int64."""
    return apply(_accumulate, (input,), ("product", dim, None if dtype is None else dtype_name(dtype)))


def logcumsumexp(input: TensorBase, dim: int) -> Any:
    """Returns `log(cumsum(exp(input), dim))`, without overflow or underflow."""
    return apply(_logcumsumexp, (input,), (dim,))


def _lines(x: Value, dim: int) -> Value:
    return build.reshape(x, around(x.shape or (1,), axis_of(dim, x.ndim)))


def _accumulate(x: Value, kind: ScanKind, dim: int, dtype: str | None) -> Result:
    dtype = dtype or (x.dtype if x.dtype in FLOATS else INT64)
    terms = build.cast(build.cast(x, dtype), dtype if dtype in FLOATS else INT64)
    return Result(build.cast(build.reshape(Scan(kind)(_lines(terms, dim)), x.shape), dtype))


def _logcumsumexp(x: Value, dim: int) -> Result:
    """Keeps each sum relative to the running maximum, and rescales it wherever that rises."""
    expect_floats(input=x)
    lines, scan = _lines(build.cast(x, promote(x.dtype, FLOAT32)), dim), Scan("linear")
    if not x.shape:
        return Result(build.copy(x))
    largest = float(np.finfo(lines.dtype).max)  # A finite shift keeps inf - inf out.
    peak = build.elementwise(lambda m: at_most(at_least(m, -largest), largest), Scan("max")(lines))
    terms = build.elementwise(lambda x, peak: exp(x - peak), lines, peak)
    factors = build.elementwise(lambda old, new: exp(old - new), scan.delayed(peak, -largest), peak)
    result = build.elementwise(lambda total, peak: log(total) + peak, scan(terms, factors), peak)
    return Result(build.cast(build.reshape(result, x.shape), x.dtype))
