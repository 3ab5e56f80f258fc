"""Moving elements: strided copies and padding."""

from collections.abc import Callable
from typing import Any

from numba import types

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.vectors import (
    load,
    pointer_cast,
    reversed_lanes,
    splat,
    store,
    store_part,
    transpose,
)
from dlcore.backends.cpu.lowering.copies import CopyRuns, PadImages
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.lowering.space_to_depth import Runs
from dlcore.backends.cpu.target import LANES

_BY_SIZE = {1: types.uint8, 2: types.int16, 4: types.float32, 8: types.int64}


@inlined
def copy_run(source: Any, target: Any, count: int) -> None:
    for start in range(0, count, LANES):
        store_part(target + start, load(source + start), count - start)


@inlined
def zero_run(target: Any, count: int) -> None:
    for start in range(0, count, LANES):
        store_part(target + start, splat(0.0), count - start)


def strided(itemsize: int, transposes: bool) -> Callable[[Span, CopyRuns], None]:
    """Builds a strided copy.

    A unit is one run along the target's fastest axis, or a vector of runs if it `transposes`.
    """
    typed, as_floats = pointer_cast(_BY_SIZE[itemsize]), pointer_cast(types.float32)

    def kernel(span: Span, job: CopyRuns) -> None:
        for unit in range(span.first, span.last):
            source, target, rest, band = typed(job.source), typed(job.target), unit, 0
            for loop in range(job.depth):
                rest, index = divmod(rest, job.sizes[loop])
                source, target = (
                    source + index * job.source_strides[loop],
                    target + index * job.target_strides[loop],
                )
                band = index if loop == 0 else band
            if transposes:
                for start in range(0, job.length, LANES):
                    block, columns = as_floats(source + start * job.source_step), job.across - band * LANES
                    stride = job.target_strides[0] // LANES
                    transpose(
                        block, job.source_step, job.length - start, as_floats(target + start), stride, columns
                    )
            elif job.source_step == 1 and job.target_step == 1:
                copy_run(source, target, job.length)
            elif job.source_step == -1 and job.target_step == 1 and job.length >= LANES:
                for start in range(0, job.length, LANES):
                    place = min(start, job.length - LANES)  # The last vector overlaps the one before it.
                    store(target + place, reversed_lanes(load(source + (1 - LANES - place))))
            else:
                for i in range(job.length):
                    target[i * job.target_step] = source[i * job.source_step]

    return kernel


def pad(span: Span, job: PadImages) -> None:
    """Pads images with zeros. A unit is one row of the result."""
    for unit in range(span.first, span.last):
        image, row = divmod(unit, job.padded_rows)
        target = job.target + unit * job.padded_length
        if 0 <= row - job.top < job.rows:
            zero_run(target, job.left)
            copy_run(
                job.source + (image * job.rows + row - job.top) * job.length, target + job.left, job.length
            )
            zero_run(target + job.left + job.length, job.padded_length - job.left - job.length)
        else:
            zero_run(target, job.padded_length)


def move_runs(span: Span, job: Runs) -> None:
    for unit in range(span.first, span.last):
        image, row = divmod(unit, job.rows)
        source = job.source + (image * job.source_size + job.source_rows[row])
        target = job.target + (image * job.target_size + job.target_rows[row])
        for run in range(job.runs):
            if job.source_rows[row] < 0 or job.source_runs[run] < 0:
                zero_run(target + job.target_runs[run], job.length)
            else:
                copy_run(source + job.source_runs[run], target + job.target_runs[run], job.length)
