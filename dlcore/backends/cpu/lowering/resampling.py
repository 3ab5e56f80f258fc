"""Resampling."""

from typing import NamedTuple

from dlcore.backends.cpu.lowering.jobs import Floats, Job, jobs_for, reads, writes
from dlcore.backends.cpu.target import LANES
from dlcore.backends.memory import ceil_div
from dlcore.ir.graph import Value
from dlcore.ir.resampling import Resample


class Resampling(NamedTuple):
    """Holds the arguments of a resampling. A unit is one row of the result."""

    images: Floats
    rows: Floats
    columns: Floats
    fill: Floats
    result: Floats
    channels: int
    height: int
    width: int
    result_height: int
    result_width: int


@jobs_for.register
def _resample(op: Resample, images: Value, rows: Value, columns: Value, fill: Value, y: Value) -> list[Job]:
    count, channels, height, width = images.shape
    sources = [reads(value, by_sample=True) for value in (images, rows, columns)]
    buffers = *sources, reads(fill), writes(y, by_sample=True)
    arguments = Resampling._make([*buffers, channels, height, width, *y.shape[2:]])
    cycles = rows.size * (10 + 6 * ceil_div(channels, LANES))
    return [Job("resampling.resample", arguments, count * y.shape[2], cycles, samples=count)]
