"""Reads what stands between the brackets of `tensor[...]`."""

import operator
from typing import Any

import numpy as np

from dlcore.errors import IndexingError
from dlcore.ir.layout import Shape
from dlcore.ops.conversion import as_array
from dlcore.ops.core import TensorCore, apply
from dlcore.ops.rules import expect, indexing, shapes
from dlcore.program.storage import Live, Storage
from dlcore.program.tape import recording

_FIRST_ROWS = 4
_LONGEST_TUPLE_LIST = 31  # PyTorch reads a nested list up to this length as a tuple, and NumPy as an array.


def _is_array(item: Any) -> bool:
    return isinstance(item, TensorCore | np.ndarray | list | range | tuple)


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


def _parsed(x: TensorCore, index: Any) -> tuple[tuple[Shape, ...], dict[int, Any]]:
    """The settings of `take_slice`, and the array that then indexes each of some axes."""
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
                raise IndexingError(
                    f"index {item} is out of range for dimension {len(starts)} of size {size}"
                )
            cells = range(operator.index(item) % size, size)[:1]
        starts.append(cells.start if cells else 0)
        steps.append(cells.step)
        sizes.append(len(cells))
    return (tuple(starts), tuple(steps), tuple(sizes), tuple(shape)), arrays


def get(x: TensorCore, index: Any) -> Any:
    """Slices first, then indexes by arrays, as PyTorch does."""
    region, arrays = _parsed(x, index)
    starts, steps, sizes, shape = region
    # A loop over samples or batches would otherwise bind a program for each of them.
    is_walk = recording.tape is None and 0 not in sizes and starts[:1] >= (_FIRST_ROWS,)
    if is_walk and sizes[1:] == x.shape[1:] and set(steps) == {1}:
        sliced = apply(indexing.take_rows, (x, Live(starts[0])), (shape,))
    else:
        sliced = apply(indexing.take_slice, (x,), region)
    if not arrays:
        return x._view(sliced)
    return apply(indexing.take, (sliced, *arrays.values()), (tuple(arrays),))


def _fitted(value: Any, shape: Shape) -> Any:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return value.expand(shape)


def replaced(x: Any, index: Any, value: Any) -> Any:
    """A copy of `x` with `value` at `index`. Where an index repeats, the last value stays."""
    if isinstance(value, int | float):
        value = x._cast_value(value)
    if (
        isinstance(index, TensorCore)
        and index.dtype == bool
        and index.shape == x.shape
        and np.ndim(value) == 0
    ):
        return x.masked_fill(index, value)
    region, arrays = _parsed(x, index)
    if not arrays:
        return apply(indexing.put_slice, (x, _fitted(x._like(value), region[-1])), region)
    places = get(x.plain_type(Storage.from_array(np.arange(x.numel()).reshape(x.shape), x.device)), index)
    value = _fitted(x._like(value), places.shape)
    sources = np.arange(x.numel())
    sources[places.numpy().reshape(-1)] = x.numel() + np.arange(places.numel())
    both = apply(shapes.concatenate, (x.flatten(), value.flatten()), (0,))
    return get(both, sources.reshape(x.shape))
