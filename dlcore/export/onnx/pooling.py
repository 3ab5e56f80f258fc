"""Exports pooling, by finding the kernel size, stride and padding that give a program's windows."""

from typing import NamedTuple

import numpy as np

from dlcore.export.onnx.nodes import Builder, Wire, constant
from dlcore.ir.dtypes import INT32
from dlcore.ir.graph import Op, Value
from dlcore.ir.primitives import AvgPool, MaxPool, Pool
from dlcore.ir.windows import Windows


class _Regular(NamedTuple):
    kernel: int
    stride: int
    before: int
    after: int


def _regular(windows: Windows) -> _Regular | None:
    """Returns None for windows of uneven steps, as adaptive pooling has."""
    size, out, step = windows.size, windows.out, windows.step
    longest = max(len(windows.cells(output)) for output in range(out))
    strides = {int(stride) for stride in np.diff([windows.starts, windows.stops]).flat if stride > 0}
    for before in range(longest):
        for kernel in range(longest, longest + before + 1):
            for stride in sorted(strides) or [1 if out > 1 else size + before]:
                span = (kernel - 1) * step + 1
                after = max((out - 1) * stride + span - size - before, 0)
                starts = range(-before, out * stride - before, stride)
                cells = ([c for c in range(start, start + span, step) if 0 <= c < size] for start in starts)
                if (
                    after < kernel  # ONNX Runtime demands it.
                    and (size + before + after - span) // stride + 1 == out
                    and all(found == list(windows.cells(output)) for output, found in enumerate(cells))
                ):
                    return _Regular(kernel, stride, before, after)
    return None


def _attributes(pool: Pool) -> dict[str, list[int]] | None:
    rows, columns = _regular(pool.rows), _regular(pool.columns)
    if rows is None or columns is None:
        return None
    kernel, strides, before, after = map(list, zip(rows, columns, strict=True))
    return {"kernel_shape": kernel, "strides": strides, "pads": before + after}


def _is_global(pool: Pool) -> bool:
    return all(axis.out == 1 and len(axis.cells(0)) == axis.size for axis in (pool.rows, pool.columns))


def _cell_table(pool: Pool) -> np.ndarray:
    """Returns (H', W', cells) indices into a flat image. The index past the end fills short windows."""
    tables = []
    for axis in (pool.rows, pool.columns):
        starts, stops = np.array([axis.starts, axis.stops])[..., None]
        cells = starts + np.arange(0, (stops - starts).max(), axis.step)
        tables.append(np.where(cells < stops, cells, -1))
    rows, columns = tables[0][:, None, :, None], tables[1][None, :, None, :]
    width = pool.columns.size
    places = np.where((rows < 0) | (columns < 0), pool.rows.size * width, rows * width + columns)
    return places.reshape(pool.rows.out, pool.columns.out, -1)


def _gathered(pool: Pool, x: Value, filler: float, graph: Builder) -> Wire:
    """Gathers each window's cells, as (N, C, H', W', cells)."""
    flat = graph.get(x, (*x.shape[:2], x.shape[2] * x.shape[3]))
    padded = graph.add("Pad", flat, [0, 0, 0, 0, 0, 1], constant(filler, x.dtype))
    return graph.add("Gather", padded, constant(_cell_table(pool)), axis=2)


def translate_max_pool(pool: MaxPool, op: Op, graph: Builder) -> None:
    (x,), (maxima, indices) = op.inputs, op.outputs
    if _is_global(pool):
        graph.put(maxima, graph.add("GlobalMaxPool", x))
    elif attributes := _attributes(pool):
        graph.put(
            maxima, graph.add("MaxPool", x, dilations=[pool.rows.step, pool.columns.step], **attributes)
        )
    else:
        graph.put(maxima, graph.add("ReduceMax", _gathered(pool, x, -np.inf, graph), [4], keepdims=0))
    if graph.uses(indices):
        table = _cell_table(pool)
        within = graph.add("ArgMax", _gathered(pool, x, -np.inf, graph), axis=4, keepdims=0)
        firsts = np.arange(0, table.size, table.shape[2]).reshape(table.shape[:2])
        places = graph.add("Add", within, constant(firsts))
        graph.put(indices, graph.add("Gather", constant(table.ravel(), INT32), places))


def translate_avg_pool(pool: AvgPool, op: Op, graph: Builder) -> None:
    (x,), axes = op.inputs, (pool.rows, pool.columns)
    wanted = np.outer(axes[0].divisors, axes[1].divisors)
    divided_by = np.outer(*(np.subtract(axis.stops, axis.starts) for axis in axes))
    if _is_global(pool):
        result = graph.add("GlobalAveragePool", x)
    elif attributes := _attributes(pool):
        counts_padding = not np.array_equal(divided_by, wanted)
        result = graph.add("AveragePool", x, count_include_pad=int(counts_padding), **attributes)
        divided_by = np.prod(attributes["kernel_shape"]) if counts_padding else divided_by
    else:
        result, divided_by = (
            graph.add("ReduceSum", _gathered(pool, x, 0, graph), [4], keepdims=0),
            np.array(1),
        )
    if (divided_by != wanted).any():
        result = graph.add("Mul", result, constant(divided_by / wanted, x.dtype))
    graph.put(op.outputs[0], result)
