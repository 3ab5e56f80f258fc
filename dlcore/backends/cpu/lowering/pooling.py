"""Pooling."""

from typing import NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering.jobs import Floats, Int32s, Ints, Job, Ref, jobs_for, reads, writes
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div
from dlcore.ir import primitives as p
from dlcore.ir.graph import Value
from dlcore.ir.windows import Windows


class Axis(NamedTuple):
    """Result `r` is made from the sources in `range(starts[r], stops[r], step)`."""

    sources: int
    results: int
    starts: Ints
    stops: Ints
    step: int
    source_scales: Floats
    result_scales: Floats


class Pooling(NamedTuple):
    source: Floats
    result: Floats
    indices: Int32s
    channels: int
    rows: Axis
    columns: Axis


def _axis(windows: Windows, backward: bool) -> Axis:
    ones, shares = np.ones(windows.size, np.float32), 1 / np.array(windows.divisors, np.float32)
    if backward:
        return Axis(windows.out, windows.size, *windows.covering(), 1, shares, ones)
    return Axis(
        windows.size,
        windows.out,
        np.array(windows.starts),
        np.array(windows.stops),
        windows.step,
        ones,
        shares,
    )


def _job(
    kernel: str, op: p.Pool, backward: bool, source: Value, result: Value, indices: Ref | int = 0
) -> list[Job]:
    count, channels = result.shape[:2]
    rows, columns = _axis(op.rows, backward), _axis(op.columns, backward)
    arguments = Pooling(
        reads(source, by_sample=True), writes(result, by_sample=True), indices, channels, rows, columns
    )
    cells = int((rows.stops - rows.starts).sum() * (columns.stops - columns.starts).sum())
    cycles = 5 * count * cells * ceil_div(channels, LANES)
    return [Job(f"pooling.{kernel}", arguments, count * rows.results, cycles, samples=count)]


@jobs_for.register
def _max_pool(op: p.MaxPool, x: Value, y: Value, indices: Value) -> list[Job]:
    return _job("max_pool", op, False, x, y, writes(indices, by_sample=True))


@jobs_for.register
def _max_pool_grad(op: p.MaxPoolGrad, grad: Value, indices: Value, x_grad: Value) -> list[Job]:
    return _job("max_pool_grad", op, True, grad, x_grad, reads(indices, by_sample=True))


@jobs_for.register
def _avg_pool(op: p.AvgPool, x: Value, y: Value) -> list[Job]:
    return _job("weighted_sum", op, False, x, y)


@jobs_for.register
def _avg_pool_grad(op: p.AvgPoolGrad, grad: Value, x_grad: Value) -> list[Job]:
    return _job("weighted_sum", op, True, grad, x_grad)
