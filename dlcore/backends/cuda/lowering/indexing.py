"""Launches that scatter, sort and scan."""

from math import isqrt
from typing import NamedTuple, get_args

from dlcore.backends.cuda.kernel import C_TYPES, load_kernel
from dlcore.backends.cuda.lowering.plan import Plan, Slot
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.memory import ceil_div
from dlcore.ir.dtypes import FLOAT64, INT64
from dlcore.ir.graph import Op, Value
from dlcore.ir.indexing import Argsort, Scatter, ScatterKind
from dlcore.ir.primitives import ScatterAdd
from dlcore.ir.scan import Scan, ScanKind

_FIRST_RUN = 128  # A row up to this length is sorted in one launch.
_SHORTEST_CHUNK = 64
_LINES_TO_FILL = 2**16  # So many lines keep a GPU busy with one thread each.


def _wrapping(dtype: str) -> str:
    """Declares the type to compute in, since signed overflow is undefined in C++."""
    return f"typedef {'unsigned ' * (dtype == INT64)}{C_TYPES[dtype]} Wrapping;\n"


def _sort(plan: Plan, keys: Value, descending: bool, order: Value | Slot, kept: int) -> None:
    """Fills `order` with the first `kept` positions of each sorted row of `keys`."""
    length = keys.shape[-1]
    shared = {"keys": keys, "length": length, "descending": descending}
    kernel, run, merged = load_kernel("sort.cu", "sort_runs", keys.dtype), _FIRST_RUN, _FIRST_RUN
    while merged < length:
        runs = Slot(keys.size, INT64)
        plan.launch(kernel, keys.size, run=run, kept=length, order=runs, **shared)
        kernel, run, merged = load_kernel("sort.cu", "merge_runs", keys.dtype), merged, 2 * merged
        shared["runs"] = runs
    plan.launch(kernel, keys.size, run=run, kept=kept, order=order, **shared)


@schedule.register
def _argsort(primitive: Argsort, plan: Plan, op: Op) -> None:
    _sort(plan, op.inputs[0], primitive.descending, op.outputs[0], primitive.count)


@schedule.register
def _scatter(primitive: Scatter | ScatterAdd, plan: Plan, op: Op) -> None:
    (*_, source, index), (result,) = op.inputs, op.outputs
    rows, width = result.shape[-2:]
    order, count = Slot(index.size, INT64), index.shape[-1]
    _sort(plan, index, False, order, count)
    kind = get_args(ScatterKind.__value__).index(getattr(primitive, "kind", "add"))
    kernel = load_kernel("scatter.cu", "scatter_rows", result.dtype, _wrapping(result.dtype), KIND=kind)
    arrays = {"tables": op.inputs[0], "source": source, "index": index, "order": order, "result": result}
    sizes = {"rows": rows, "count": count, "width": width}
    plan.launch(kernel, result.size, starts_at_zero=isinstance(primitive, ScatterAdd), **arrays, **sizes)


class _Chunks(NamedTuple):
    along: int
    inner: int
    length: int
    per_line: int
    reverse: bool


@schedule.register
def _scan(primitive: Scan, plan: Plan, op: Op) -> None:
    x, factors = op.inputs[0], op.inputs[-1]
    outer, along, inner = x.shape
    length = along if outer * inner >= _LINES_TO_FILL else max(_SHORTEST_CHUNK, isqrt(along))
    chunks = _Chunks(along, inner, length, ceil_div(along, length), primitive.reverse)
    threads, wide = outer * chunks.per_line * inner, INT64 if x.dtype == INT64 else FLOAT64
    summaries = {"chunk_values": Slot(threads, wide), "chunk_factors": Slot(threads, wide)}
    kind = get_args(ScanKind.__value__).index(primitive.kind)

    def launch(function: str, **outputs: Value) -> None:
        kernel = load_kernel("scan.cu", function, x.dtype, _wrapping(wide), KIND=kind, Wide=wide)
        plan.launch(kernel, threads, x=x, factors=factors, chunks=chunks, **summaries, **outputs)

    if chunks.per_line > 1:
        launch("summarize_chunks")
    launch("scan_chunks", y=op.outputs[0])
