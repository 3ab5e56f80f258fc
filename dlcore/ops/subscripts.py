"""Reads what stands between the brackets of `tensor[...]`."""

import operator
from typing import Any

import numpy as np

from dlcore.context import context
from dlcore.errors import IndexingError
from dlcore.ir.build import broadcast_shape
from dlcore.ir.dtypes import INT32, INT64
from dlcore.ir.layout import Shape
from dlcore.ops.conversion import as_array
from dlcore.ops.core import TensorCore, apply, from_array
from dlcore.ops.rules import expect, indexing
from dlcore.ops.views import Chain, Select, Slice, Take

_ARRAY_TYPES = TensorCore, np.ndarray, list, range, tuple
_LONGEST_TUPLE_LIST = 31  # PyTorch reads a nested list up to this length as a tuple, and NumPy as an array.


def _is_array(item: Any) -> bool:
    return isinstance(item, _ARRAY_TYPES)


def _is_mask(index: Any) -> bool:
    return isinstance(index, TensorCore) and index.dtype == bool


def _expanded(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """One item for each axis, and `None` for each new one. A mask becomes the places where it holds."""
    if isinstance(index, list) and len(index) <= _LONGEST_TUPLE_LIST and any(map(_is_array, index)):
        raise IndexingError(
            "a list that holds lists, arrays or tensors is ambiguous as an index: write x[tuple(index)] to "
            "index several dimensions, or x[dlcore.tensor(index)] to index the first"
        )
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if _is_array(item) and not isinstance(item, TensorCore):
            item = as_array(item, None if np.size(item) else np.int64)
            item = item if item.ndim or item.dtype.name not in (INT32, INT64) else int(item)
        items.append(item)
    is_mask = [_is_array(item) and item.dtype == bool for item in items]
    named = sum(
        item.ndim if mask else item is not None and item is not ...
        for item, mask in zip(items, is_mask, strict=True)
    )
    if named > len(shape) or sum(item is ... for item in items) > 1:
        raise IndexingError(
            f"expected at most {len(shape)} indices and one ... for shape {shape}, got {named}"
        )
    result: list[Any] = []
    for item, mask in zip(items, is_mask, strict=True):
        if mask:
            axis = sum(earlier is not None for earlier in result)
            if not item.ndim or item.shape != shape[axis : axis + item.ndim]:
                raise IndexingError(
                    f"expected a mask that matches shape {shape} from dimension {axis}, got {item.shape}"
                )
            result += np.nonzero(np.asarray(item))
        else:
            result += [slice(None)] * (len(shape) - named) if item is ... else [item]
    return result + [slice(None)] * (len(shape) - sum(item is not None for item in result))


def _parsed(x: TensorCore, index: Any) -> tuple[Chain, dict[int, Any]]:
    """The view that the index makes, and the array that then indexes each of some axes of that."""
    starts: list[int] = []
    steps: list[int] = []
    sizes: list[int] = []
    shape: list[int] = []
    arrays: dict[int, Any] = {}
    for item in _expanded(index, x.shape):
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(starts)]
        if _is_array(item):
            arrays[len(shape)], item = item, slice(None)
        if isinstance(item, slice):
            expect(item.step != 0, "a slice step other than 0", item)
            cells = range(size)[item]
            shape.append(len(cells))
        else:
            expect(
                isinstance(item, int | np.integer) and not isinstance(item, bool),
                "an integer index",
                repr(item),
            )
            if not -size <= item < size:
                raise IndexingError(indexing.out_of_range(len(starts), size).format(item))
            cells = range(operator.index(item) % size, size)[:1]
        starts.append(cells.start if cells else 0)
        steps.append(cells.step)
        sizes.append(len(cells))
    region = Slice(tuple(starts), tuple(steps), tuple(sizes), tuple(shape))
    if not arrays:
        return (region,), arrays
    is_whole = region.sizes == region.shape == x.shape and min(steps) > 0
    chain: Chain = () if is_whole else (region,)
    remaining = {}
    for place, array in arrays.items():
        axis = place - (len(region.shape) - len(shape))
        if array.ndim or array.dtype.name not in (INT32, INT64):
            remaining[axis] = array
        else:  # As in PyTorch, it counts as a plain integer, and makes a view.
            del shape[axis]
            chain += (Select(tuple(shape), axis, array._snapshot()),)
    return chain, remaining


def get(x: Any, index: Any) -> Any:
    """Slices first, then indexes by arrays, as PyTorch does."""
    chain, arrays = _parsed(x, index)
    if _is_mask(index) and (picked := _pick_on_host(x, arrays)) is not None:
        return picked
    for op in chain:
        x = x._as_view(op.read(x), op)
    return apply(indexing.take, (x, *arrays.values()), (tuple(arrays),)) if arrays else x


def _pick_on_host(x: Any, arrays: dict[int, Any]) -> Any:
    """What a mask picks, if NumPy can read it directly. A program would be bound for each count."""
    if context.tracer is not None or (context.grad_enabled and x.requires_grad):
        return None
    if (array := x._storage.host_array()) is None:
        return None
    picked = from_array(array[tuple(arrays.values())], x._held.backend)
    picked._is_permuted = x._is_permuted and picked.ndim > 1
    return picked


def _take(shape: Shape, arrays: dict[int, Any]) -> Take:
    """The checked indices of an assignment, on the host."""
    index: list[Any] = [slice(None)] * len(shape)
    for axis, array in arrays.items():
        index[axis] = np.asarray(array)
        indexing.check_on_host(index[axis], axis, shape[axis])
    broadcast_shape(*(array.shape for array in arrays.values()))
    return Take(np.broadcast_to(False, shape)[tuple(index)].shape, tuple(index))


def _fitted(value: Any, shape: Shape) -> Any:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return value if value.shape == shape else value.expand(shape)


def put(x: Any, index: Any, value: Any) -> None:
    """Writes `value` at `index`. Where an index repeats, the last value stays."""
    if isinstance(value, int | float):
        value = x._cast_value(value)
    if _is_mask(index) and index.shape == x.shape and np.ndim(value) == 0:
        x._write(x.masked_fill(index, value))
        return
    chain, arrays = _parsed(x, index)
    if arrays:
        chain += (_take(chain[-1].shape if chain else x.shape, arrays),)
    elif isinstance(value, TensorCore) and x._has_view(value, chain):  # as after `x[index] += 1`
        return
    x._write(_fitted(x._like(value), chain[-1].shape), chain)
