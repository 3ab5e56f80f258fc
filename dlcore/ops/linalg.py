"""Computes norms, triangular parts and batched products of matrices."""

from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from dlcore.ir import build
from dlcore.ir.dtypes import FLOAT32, FLOATS, INT64, promote
from dlcore.ir.formula import Expr, constant, sqrt, where
from dlcore.ir.graph import Value
from dlcore.ops.conversion import dtype_name
from dlcore.ops.core import TensorBase, apply
from dlcore.ops.rules import Result, expect, expect_floats, linalg, reductions


def bmm(input: TensorBase, mat2: TensorBase) -> Any:
    """Multiplies two stacks of matrices, (B, N, M) by (B, M, P), with no broadcasting."""
    a, b = np.shape(input), np.shape(mat2)
    expect(len(a) == len(b) == 3 and a[0] == b[0], "shapes (B, N, M) and (B, M, P)", f"{a} and {b}")
    return apply(linalg.matmul, (input, mat2))


def tril(input: TensorBase, diagonal: int = 0) -> Any:
    """Zeroes each matrix above a diagonal. The main one is 0, and those above it count up."""
    expect(isinstance(diagonal, Integral), "a whole number as diagonal", repr(diagonal))
    return apply(_triangle, (input,), (int(diagonal), True))


def triu(input: TensorBase, diagonal: int = 0) -> Any:
    """Zeroes each matrix below a diagonal. The main one is 0, and those above it count up."""
    expect(isinstance(diagonal, Integral), "a whole number as diagonal", repr(diagonal))
    return apply(_triangle, (input,), (int(diagonal), False))


def norm(
    input: TensorBase,
    p: float | str | None = "fro",
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    """Returns `sum(abs(input) ** p) ** (1 / p)` over `dim`, or over all dimensions.

    Args:
        p: "fro" and None mean 2. `inf` gives the largest magnitude, `-inf` the smallest, and 0 the number of
            elements that are not zero. The gradient is 0 wherever the norm or the element is.
        dim: A dimension, or several.
        keepdim: Keeps those dimensions, with size 1.
        dtype: A floating type to cast the input to first, at least as wide as its own.
    """
    p = 2 if p is None or p == "fro" else p
    expect(isinstance(p, Real), 'a number or "fro" as p', repr(p))
    dims = tuple(dim) if isinstance(dim, list) else dim
    return apply(_norm, (input,), (float(p), dims, keepdim, None if dtype is None else dtype_name(dtype)))


def _triangle(x: Value, diagonal: int, is_lower: bool) -> Result:
    expect(x.ndim >= 2, "a tensor with at least two dimensions", f"shape {x.shape}")
    rows, columns = (build.positions(x.shape, axis) for axis in (x.ndim - 2, x.ndim - 1))
    offset = build.scalar(min(max(diagonal, -(2**31)), 2**31), INT64)

    def masked(x: Expr, row: Expr, column: Expr, offset: Expr) -> Expr:
        return where(column <= row + offset if is_lower else column >= row + offset, x, constant(0, x.dtype))

    return Result(build.elementwise(masked, x, rows, columns, offset))


def _norm(x: Value, p: float, dims: reductions.Dims, keepdim: bool, dtype: str | None) -> Result:
    """Builds the p-norm. Each `where` makes the derived gradient match PyTorch's subgradient at 0."""
    expect_floats(input=x)
    dtype = dtype or x.dtype
    expect(dtype in FLOATS and promote(dtype, x.dtype) == dtype, f"a dtype as wide as {x.dtype}", dtype)
    axes, wide = reductions.axes_of(x, dims), build.cast(x, promote(dtype, FLOAT32))
    if p < 0 or p == inf:
        expect(all(x.shape[axis] for axis in axes), f"elements to take the {p} norm of", f"shape {x.shape}")
    sizes = build.elementwise(lambda x: where(abs(x) > 0, abs(x), abs(x) * 0), wide)

    def total(terms: Value) -> Value:
        return reductions.total(terms, dims, keepdim).output

    if abs(p) == inf:
        extreme: Any = reductions.extreme(sizes, dims, keepdim, p < 0, nans_tie=True)

        def backward(grad: Value) -> list[Value]:  # The derived one would spread a NaN to every element.
            (shares,) = extreme.backward(build.cast(grad, wide.dtype))
            return [build.elementwise(lambda g, x: where(x > 0, g, where(x < 0, -g, 0.0)), shares, wide)]

        return Result(build.cast(extreme.output, dtype), backward)
    if p == 0:
        counts = total(build.elementwise(lambda x: (x != 0).to(x.dtype), wide))
        return Result(build.cast(counts, dtype), lambda grad: [build.full(x.shape, 0, x.dtype)])
    if p == 1:
        result = total(sizes)
    elif p == 2:
        squares = total(build.elementwise(lambda x: x * x, wide))
        result = build.elementwise(lambda t: where(t == 0, 0.0, sqrt(t)), squares)
    else:
        power, of_zero = build.scalar(p, wide.dtype), 0.0 if p > 0 else inf
        powers = total(build.elementwise(lambda x, p: where(x == 0, of_zero, abs(x) ** p), wide, power))
        result = build.elementwise(lambda t, p: where(t == of_zero, 0.0, t ** (1 / p)), powers, power)
    return Result(build.cast(result, dtype))
