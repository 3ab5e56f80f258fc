"""Operations that rearrange elements."""

from math import prod
from typing import Any

from dlcore.ir import build
from dlcore.ir.dtypes import promote
from dlcore.ir.graph import Value
from dlcore.ir.layout import Shape
from dlcore.ir.primitives import Concat
from dlcore.ops.rules import Result, axis_of, expect


def reshape(x: Value, shape: Shape) -> Result:
    valid = all(isinstance(size, int) and size >= -1 for size in shape) and shape.count(-1) <= 1
    expect(valid, "a shape of whole numbers, with at most one -1", shape)
    known = prod(size for size in shape if size != -1)
    full = tuple(x.size // known if size == -1 and known else size for size in shape)
    expect(prod(full) == x.size and -1 not in full, f"a shape for the {x.size} elements of {x.shape}", shape)
    return Result(build.reshape(x, full))


def flatten(x: Value, start_dim: int, end_dim: int) -> Result:
    first, last = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim)
    expect(
        first <= last, "start_dim to come before end_dim", f"{start_dim} and {end_dim} for shape {x.shape}"
    )
    return reshape(x, (*x.shape[:first], prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def batch_input(flat: Value, shape: Shape, dtype: str) -> Result:
    """Makes a tensor of a row-major host array. The copy keeps the user's memory out of any result."""
    return Result(build.elementwise(lambda x: x.to(dtype), build.reshape(flat, shape)))


def permute(x: Value, dims: Shape) -> Result:
    order = tuple(axis_of(dim, x.ndim) for dim in dims)
    expect(sorted(order) == list(range(x.ndim)), f"each of the {x.ndim} dimensions once", dims)
    return Result(build.permute(x, order))


def expand(x: Value, sizes: Shape) -> Result:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    shape = tuple(have if size == -1 else size for have, size in zip(own, sizes, strict=False))
    fits = len(own) == len(sizes) and all(a in (1, b) and b >= 0 for a, b in zip(own, shape, strict=True))
    fits = fits and -1 not in sizes[: len(sizes) - x.ndim]
    expect(fits, f"a shape that {x.shape} broadcasts to", sizes)
    return Result(build.expand(x, shape))


def concatenate(*arguments: Any) -> Result:
    *parts, dim = arguments
    first = parts[0]
    expect(first.shape, "tensors with at least one dimension", "a scalar")
    axis = axis_of(dim, first.ndim)
    for part in parts:
        same = part.ndim == first.ndim and all(
            a == axis or part.shape[a] == n for a, n in enumerate(first.shape)
        )
        expect(same, f"shapes that differ only in dimension {axis}", f"{first.shape} and {part.shape}")
    dtype = promote(*(part.dtype for part in parts))
    return Result(Concat(axis)(*(build.cast(part, dtype) for part in parts)))
