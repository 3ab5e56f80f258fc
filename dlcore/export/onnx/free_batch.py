"""Frees the batch dimension.

Translations at two batch sizes must be one graph, whose constants alone differ. Each number that differs
is taken as linear in the batch size, which a third, much larger batch must bear out.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np

from dlcore.errors import Error, UsageError
from dlcore.export.onnx.nodes import CONSTANT, INPUT, Builder, OnnxNode, Wire, constant, nodes_behind
from dlcore.export.onnx.translation import Translation
from dlcore.ir.dtypes import INT64
from dlcore.ir.graph import MAX_ELEMENTS

FIRST_BATCH = 2  # A batch of 1 records fewer operations.
_LARGE_BATCH = 4099
_MOST_CONSTANT_ELEMENTS = 2**24  # Unlike the other values, constants take memory while they are recorded.
_ROUNDING = 1e-5

type Dims = list[int | str | None]


def free_batch(first: Translation, translate_at: Callable[[int], Translation]) -> list[Dims]:
    """Makes the nodes of `first` serve any batch. Returns the dimensions of its outputs."""
    second = translate_at(FIRST_BATCH + 1)
    pairs = _matched([first, second])
    translations = [first, second, translate_at(_large_batch(first, second, pairs))]
    matched = _matched(translations)
    _check_single_sample(first, second, translate_at)
    line = _BatchScaling([translation.batch for translation in translations])
    for group in matched:
        node = group[0]
        for place, wire in enumerate(node.inputs):
            if wire is not None and wire.node.kind == CONSTANT:
                arrays = [other.inputs[place].node.data for other in group]  # type: ignore[union-attr]
                is_shape = (node.kind, place, node.attributes) == ("Reshape", 1, {})
                node.inputs[place] = line.freed(wire, arrays, node, is_shape)
    for name, wire in first.outputs.items():
        if wire.node.kind == CONSTANT:
            first.outputs[name] = line.freed(
                wire, [t.outputs[name].node.data for t in translations], wire.node
            )
    return [
        [
            sizes[0] if len(set(sizes)) == 1 else "batch" if list(sizes) == line.batches else None
            for sizes in zip(*(spec.shape for spec in specs), strict=True)
        ]
        for specs in zip(*(translation.specs for translation in translations), strict=True)
    ]


def _refuse(reason: str, node: OnnxNode | None = None) -> NoReturn:
    error = UsageError(
        f"cannot export with a free batch dimension: {reason}. Make forward treat every batch alike, or "
        "export for one size with batch_size="
    )
    if node is not None:
        error.layer_path, error.layer = node.layer
    raise error


def _matched(translations: Sequence[Translation]) -> list[tuple[OnnxNode, ...]]:
    """Pairs each node of the first translation with its counterparts in the others."""
    orders = [nodes_behind(list(translation.outputs.values())) for translation in translations]
    places = {node: place for order in orders for place, node in enumerate(order)}

    def links(wires: Any) -> list[Any]:
        return [wire and (places[wire.node], wire.place) for wire in wires]

    def form(node: OnnxNode) -> Any:
        data = node.data.dtype if node.kind == CONSTANT else node.data
        return node.kind, node.attributes, links(node.inputs), data

    reason = f"forward does other things for a batch of {translations[-1].batch} than for {FIRST_BATCH}"
    for group in zip_longest(*orders):
        if None in group or any(form(node) != form(group[0]) for node in group):
            _refuse(reason, next((node for node in group if node and node.layer[1]), None))
    ends = [
        (list(t.outputs), links(t.outputs.values()), [len(s.shape) for s in t.specs]) for t in translations
    ]
    if any(end != ends[0] for end in ends):
        _refuse(reason)
    return list(zip(*orders, strict=True))


def _large_batch(first: Translation, second: Translation, pairs: list[tuple[OnnxNode, ...]]) -> int:
    """Returns a batch size as large as the limits on a value's size allow."""

    def largest(shapes: Any, batch: int) -> float:
        grown = (np.add(a, np.subtract(b, a) * float(batch - FIRST_BATCH)) for a, b in shapes)
        return float(max(map(np.prod, grown), default=0))

    def growing(shapes: Any) -> set[Any]:
        return {(a, b) for a, b in shapes if a != b and len(a) == len(b)}

    values = growing((a.shape, b.shape) for a, b in zip(first.values, second.values, strict=False))
    constants = growing((a.data.shape, b.data.shape) for a, b in pairs if a.kind == CONSTANT)
    batch = _LARGE_BATCH
    while batch > 9 and (
        largest(values, batch) > MAX_ELEMENTS or largest(constants, batch) > _MOST_CONSTANT_ELEMENTS
    ):
        batch = batch // 2 | 1
    return batch


def _check_single_sample(
    first: Translation, second: Translation, translate_at: Callable[[int], Translation]
) -> None:
    single = None
    with suppress(Error):  # A model that refuses one sample has no answer to differ from.
        single = translate_at(1)
    if single is not None and not (
        single.outline == first.outline
        and len(single.scalars) == len(first.scalars) == len(second.scalars)
        and all(
            a == b == c or _close(a, 2 * b - c) or b != b
            for a, b, c in zip(single.scalars, first.scalars, second.scalars, strict=True)
        )
    ):
        _refuse(f"forward does other things for a batch of 1 than for {FIRST_BATCH}")


def _close(a: Any, b: Any) -> bool:
    return np.allclose(a, b, _ROUNDING, 0) if np.asarray(a).dtype.kind == "f" else np.array_equal(a, b)


class _BatchScaling:
    """Rebuilds constants from the size of the first input."""

    def __init__(self, batches: list[int]) -> None:
        self.batches, self.graph = batches, Builder()
        shape = self.graph.add("Shape", Wire(OnnxNode(INPUT, data=0)))
        self.batch = self.graph.add("Gather", shape, constant(0, INT64))

    def freed(self, wire: Wire, arrays: list[np.ndarray], user: OnnxNode, is_shape: bool = False) -> Wire:
        first = arrays[0]
        if all(np.array_equal(array, first, equal_nan=True) for array in arrays):
            return wire
        if any(array.ndim != first.ndim for array in arrays):
            self._refuse(user)
        if any(array.shape != first.shape for array in arrays):
            return self._grown(arrays, user)
        varies = (np.array(arrays) != first).any(0)
        if is_shape and varies.sum() == 1:
            return constant(np.where(varies, -1, first))
        return self._linear(arrays, user)

    def _refuse(self, user: OnnxNode) -> NoReturn:
        _refuse(
            "a number or an array in forward changes from call to call, or not in step with the batch", user
        )

    def _linear(self, arrays: Sequence[Any], user: OnnxNode) -> Wire:
        """Rebuilds numbers that grow with the batch: a shape, a bound of a slice, a mean's count."""
        first, second, large = map(np.asarray, arrays)
        if first.dtype.kind not in "if":
            self._refuse(user)
        slope = second - first
        offset = first - slope * FIRST_BATCH
        if not _close(slope * self.batches[2] + offset, large):
            self._refuse(user)
        batch = self.batch if first.dtype == INT64 else self.graph.cast(self.batch, first.dtype.name)
        return self.graph.add("Add", self.graph.add("Mul", batch, constant(slope)), constant(offset))

    def _grown(self, arrays: list[np.ndarray], user: OnnxNode) -> Wire:
        """Rebuilds an evenly spaced array with the batch in its shape, such as zeros or `arange`."""
        graph, large = self.graph, arrays[2]
        axes = [axis for axis in range(large.ndim) if len({array.shape[axis] for array in arrays}) > 1]
        if any(large.shape[axis] < 2 for axis in axes):
            self._refuse(user)
        corner = large[tuple(slice(1 if axis in axes else None) for axis in range(large.ndim))]
        wire, expected = constant(corner), [corner] * len(arrays)
        for axis in axes:
            beside = large[
                tuple(
                    slice(a == axis, 1 + (a == axis)) if a in axes else slice(None) for a in range(large.ndim)
                )
            ]
            if not np.array_equal(beside, corner, equal_nan=True) and large.dtype.kind in "if":
                along, step = tuple(-1 if a == axis else 1 for a in range(large.ndim)), beside - corner
                sizes = [array.shape[axis] for array in arrays]
                expected = [
                    e + step * np.arange(n).reshape(along) for e, n in zip(expected, sizes, strict=True)
                ]
                places = graph.add("Range", constant(0, INT64), self._linear(sizes, user), constant(1, INT64))
                places = graph.cast(graph.reshape(places, along), large.dtype.name)
                wire = graph.add("Add", wire, graph.add("Mul", places, constant(step)))
        for found, array in zip(expected, arrays, strict=True):
            if not _close(array, np.broadcast_to(found, array.shape)):
                self._refuse(user)
        return graph.add("Expand", wire, self._linear([array.shape for array in arrays], user))
