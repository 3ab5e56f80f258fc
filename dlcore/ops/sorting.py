"""Sorts along one dimension. Every sort is stable, and NaN is above every number."""

from numbers import Integral
from typing import Any, NamedTuple

from dlcore.ir import build
from dlcore.ir.dtypes import FLOATS, INT64
from dlcore.ir.graph import Value
from dlcore.ir.indexing import Argsort
from dlcore.ops.core import TensorBase, apply
from dlcore.ops.rules import Result, axis_of, expect
from dlcore.ops.rules.indexing import around, gather_along


class ValuesAndIndices(NamedTuple):
    values: Any
    indices: Any


def sort(
    input: TensorBase, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    """Returns the values sorted along `dim`, and the index that each had. The sort is always stable."""
    return ValuesAndIndices(*apply(_sort, (input,), (dim, bool(descending), None)))


def argsort(input: TensorBase, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    """Returns the indices that `sort` gives."""
    return apply(_argsort, (input,), (dim, bool(descending), None))


def topk(
    input: TensorBase, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Returns the `k` largest or smallest values along `dim`, always sorted, and their indices.

    Of equal values, the one with the lower index comes first.
    """
    expect(isinstance(k, Integral) and not isinstance(k, bool), "a whole number as k", repr(k))
    return ValuesAndIndices(*apply(_sort, (input,), (dim, bool(largest), int(k))))


def _argsort(x: Value, dim: int, descending: bool, k: int | None) -> Result:
    axis, shape = axis_of(dim, x.ndim), x.shape or (1,)
    outer, length, inner = lines = around(shape, axis)
    count = length if k is None else k
    expect(0 <= count <= length, f"a k from 0 to {length}, the size of dimension {axis}", k)
    keys = build.reshape(x if x.dtype in FLOATS else build.cast(x, INT64), lines)
    is_last = axis == len(shape) - 1
    rows = build.reshape(keys if is_last else build.permute(keys, (0, 2, 1)), (outer * inner, length))
    order = Argsort(descending, count if x.shape else 1)(rows)
    if not is_last:
        order = build.permute(build.reshape(order, (outer, inner, count)), (0, 2, 1))
    return Result(build.reshape(order, (*shape[:axis], count, *shape[axis + 1 :]) if x.shape else ()))


def _sort(x: Value, dim: int, descending: bool, k: int | None) -> Result:
    order = _argsort(x, dim, descending, k).output
    return Result(gather_along(x, axis_of(dim, x.ndim), order) if x.shape else build.copy(x), extras=[order])
