"""Strided copies, and gathering rows."""

from math import gcd, prod
from typing import NamedTuple

from dlcore.backends.cuda.kernel import load_kernel
from dlcore.backends.cuda.lowering.inlining import can_return, returning
from dlcore.backends.cuda.lowering.interleaving import interleave, is_interleaving
from dlcore.backends.cuda.lowering.lines import lanes_of
from dlcore.backends.cuda.lowering.plan import Plan
from dlcore.backends.cuda.lowering.pointwise import fill_with_zeros
from dlcore.backends.cuda.lowering.printing import Computed
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.sweeps import BFLOAT16_LANES, Sweep, is_large
from dlcore.ir import primitives as p
from dlcore.ir.dtypes import BFLOAT16, FLOAT32, ITEMSIZE
from dlcore.ir.graph import MAX_ELEMENTS, Op, Value
from dlcore.ir.strides import Mode

_WIDEST_LOAD = 16  # bytes
_LARGEST_FLATTENED = 1 << 13  # elements of an image


def _transfer(plan: Plan, x: Value, transfer: p.Transfer, output: Value) -> None:
    shape, source, target = transfer
    loops: list[tuple[int, int, int]] = [*transfer.loops()]
    arguments = {
        "source": x,
        "source_offset": source.offset,
        "target_offset": target.offset,
        "target": output,
    }
    is_image = 4 in (x.ndim, output.ndim)
    if not is_large((prod(shape), 1, 1, 1) if is_image else (prod(shape),)):
        kernel, table = (
            load_kernel("copy.cu", "strided_copy", x.dtype, LANES=1),
            plan.table(*zip(*loops, strict=True)),
        )
        plan.task(kernel, prod(shape), loops=table, depth=len(loops), **arguments)
        return
    (run, *steps), *others = loops
    starts = [source.offset, target.offset, *(stride for _, *both in others for stride in both)]
    lanes = gcd(_WIDEST_LOAD // ITEMSIZE[x.dtype], run, *starts) if steps == [1, 1] else 1
    loops[0] = run // lanes, steps[0] * lanes, steps[1] * lanes
    loops[-1] = MAX_ELEMENTS, *loops[-1][1:]  # The slowest loop needs no end, so one kernel serves any batch.
    prelude = f"#define LOOPS {{{', '.join('{{{}, {}, {}}}'.format(*loop) for loop in loops)}}}\n"
    kernel = load_kernel("copy.cu", "sized_copy", x.dtype, prelude, LANES=lanes)
    plan.launch(kernel, prod(shape) // lanes, **arguments)


@schedule.register
def _copy(primitive: p.Copy, plan: Plan, op: Op) -> None:
    (output,) = op.outputs
    if is_interleaving(op):
        interleave(plan, op)
        return
    if not primitive.fills_output:
        fill_with_zeros(plan, output)
    transfers = primitive.transfers([x.shape for x in op.inputs], output.shape)
    for x, transfer in zip(op.inputs, transfers, strict=True):
        _transfer(plan, x, transfer, output)


class SliceRuns(NamedTuple):
    """Describes a slice: see `kernels/slice.cu`."""

    offset: int
    length: int
    rows: int
    row_stride: int
    block_stride: int


def _runs(copy: p.StridedCopy) -> SliceRuns | None:
    if copy.source is None or len(copy.source.axes[0]) not in (1, 2, 3):
        return None
    block, row, run = (Mode(1, 0), Mode(1, 0), *copy.source.axes[0])[-3:]
    return SliceRuns(copy.source.offset, run.size, *row, block.stride) if run.stride == 1 else None


def _is_flattening(copy: p.StridedCopy, op: Op) -> bool:
    """Whether the copy turns each image into a row, and the image is small enough to stay in the L1 cache."""
    (x,), (y,) = op.inputs, op.outputs
    if copy.source is None or x.ndim != 4 or y.shape != (x.shape[0], prod(x.shape[1:])):
        return False
    images, channels, pixels = x.shape[0], x.shape[1], prod(x.shape[2:])
    modes = Mode(images, y.shape[1]), Mode(channels, 1), Mode(pixels, channels)
    is_whole = copy.source.offset == 0 and tuple(copy.source.axes[0]) == modes[images == 1 :]
    return is_whole and x.dtype in (FLOAT32, BFLOAT16) and y.shape[1] <= _LARGEST_FLATTENED


@can_return.register
def _is_slice(copy: p.StridedCopy, op: Op) -> bool:
    if len(op.inputs) != 1:
        return False
    runs, (y,) = _runs(copy), op.outputs
    if _is_flattening(copy, op):
        return True
    if runs is None or y.dtype != FLOAT32:
        return False
    alignment = gcd(runs.offset, runs.length, runs.row_stride, runs.block_stride)
    return lanes_of(y.shape) == 1 or alignment % BFLOAT16_LANES == 0


@returning.register
def _read_slice(copy: p.StridedCopy, plan: Plan, op: Op, lanes: int, sweep: Sweep | None) -> Computed:
    if _is_flattening(copy, op):
        (x,) = op.inputs
        kernel = load_kernel("slice.cu", "read_planes", x.dtype, LANES=lanes)
        return Computed(kernel, {"source": x, "channels": x.shape[1], "pixels": prod(x.shape[2:])})
    kernel = load_kernel("slice.cu", "read_slice", LANES=lanes)
    return Computed(kernel, {"source": op.inputs[0], "runs": _runs(copy)})


@schedule.register
def _gather(primitive: p.Gather, plan: Plan, op: Op) -> None:
    (table, index), (picked,) = op.inputs, op.outputs
    kernel, (rows, width) = load_kernel("gather.cu", "gather_rows", table.dtype), table.shape
    plan.task(kernel, picked.size, table=table, index=index, rows=rows, width=width, picked=picked)
