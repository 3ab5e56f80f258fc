"""Implements `tensor[index]` and `tensor[index] = value`."""

import operator
from typing import Any

import numpy as np

from dlcore.context import context
from dlcore.errors import IndexingError
from dlcore.ir.dtypes import INT32, INT64
from dlcore.ir.layout import Shape
from dlcore.ops.conversion import as_array
from dlcore.ops.core import TensorBase, apply, from_array
from dlcore.ops.rules import expect, indexing
from dlcore.ops.views import Chain, SelectView, SliceView, TakeView

_ARRAY_TYPES = TensorBase, np.ndarray, list, range, tuple
_LONGEST_TUPLE_LIST = 31  # PyTorch reads a nested list up to this length as a tuple, and NumPy as an array.


def _is_array(item: Any) -> bool:
    return isinstance(item, _ARRAY_TYPES)


def _is_mask(index: Any) -> bool:
    return isinstance(index, TensorBase) and index.dtype == bool


def _expanded(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """Returns an index item for each axis, and `None` for each new one.

    A mask becomes its nonzero indices.
    """
    if isinstance(index, list) and len(index) <= _LONGEST_TUPLE_LIST and any(map(_is_array, index)):
        raise IndexingError(
            "a list that holds lists, arrays or tensors is ambiguous as an index: write x[tuple(index)] to "
            "index several dimensions, or x[dlcore.tensor(index)] to index the first"
        )
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if _is_array(item) and not isinstance(item, TensorBase):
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


def _parsed(x: TensorBase, index: Any) -> tuple[Chain, dict[int, Any]]:
    """Splits an index into its basic part, as a view chain, and its index arrays by axis of that view."""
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
    region = SliceView(tuple(starts), tuple(steps), tuple(sizes), tuple(shape))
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
            chain += (SelectView(tuple(shape), axis, array._snapshot()),)
    return chain, remaining


def get(x: Any, index: Any) -> Any:
    """Slices first, then indexes by arrays, as PyTorch does."""
    if _is_mask(index) and (picked := _pick_on_host(x, index)) is not None:
        return picked
    chain, arrays = _parsed(x, index)
    for op in chain:
        x = x._as_view(op.read(x), op)
    return apply(indexing.take, (x, *arrays.values()), (tuple(arrays),)) if arrays else x


def _pick_on_host(x: Any, mask: Any) -> Any:
    """Applies a boolean mask with NumPy, or returns None.

    Otherwise each result size would compile a program.
    """
    if context.tracer is not None or (context.grad_enabled and x.requires_grad):
        return None
    if not mask.ndim or mask.shape != x.shape[: mask.ndim] or (array := x._storage.host_array()) is None:
        return None
    places = np.flatnonzero(mask.numpy())  # Far faster than a mask, or than an index for each axis.
    if array.flags.c_contiguous:
        rows = array.reshape(mask.numel(), *x.shape[mask.ndim :])[places]
    else:
        rows = array[np.unravel_index(places, mask.shape)]
    picked = from_array(rows, x._held.backend)
    picked._is_permuted = x._is_permuted and picked.ndim > 1
    return picked


def _take(x: Any, shape: Shape, arrays: dict[int, Any]) -> TakeView:
    """Returns the last view op of an index assignment.

    Under a tracer or on a GPU, indices stay on the device.
    """
    is_on_device = context.tracer is not None or x._held.backend.is_asynchronous
    index: list[Any] = [slice(None)] * len(shape)
    for axis, array in arrays.items():
        if is_on_device and isinstance(array, TensorBase) and array._held.backend is x._held.backend:
            index[axis] = array
        else:
            index[axis] = np.asarray(array)
            indexing.check_on_host(index[axis], axis, shape[axis])
    return TakeView(
        indexing.taken_shape(shape, [a.shape for a in arrays.values()], tuple(arrays)), tuple(index)
    )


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
        chain += (_take(x, chain[-1].shape if chain else x.shape, arrays),)
    elif isinstance(value, TensorBase) and x._has_view(value, chain):  # as after `x[index] += 1`
        return
    x._write(_fitted(x._like(value), chain[-1].shape), chain)
