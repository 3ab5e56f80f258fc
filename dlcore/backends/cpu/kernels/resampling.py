"""Bilinear resampling, on vectors of channels."""

from typing import Any

import numpy as np

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.vectors import load, splat, store_part
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.lowering.resampling import Resampling
from dlcore.backends.cpu.target import LANES


@inlined
def _split(coordinate: Any, size: int) -> Any:
    """Returns the pixel at or before a coordinate, and the weight of the next one."""
    near = coordinate if -1 < coordinate < size else np.float32(-1)
    whole = np.floor(near)
    return int(whole), near - whole


@inlined
def _pixel(job: Resampling, image: Any, row: int, column: int) -> Any:
    if 0 <= row < job.height and 0 <= column < job.width:
        return load(image + (row * job.width + column) * job.channels)
    return splat(job.fill[0])


@inlined
def _along(job: Resampling, image: Any, row: int, left: int, across: Any) -> Any:
    value = _pixel(job, image, row, left)
    if across > 0:
        value += splat(across) * (_pixel(job, image, row, left + 1) - value)
    return value


def resample(span: Span, job: Resampling) -> None:
    channels = job.channels
    for unit in range(span.first, span.last):
        image = job.images + unit // job.result_height * job.height * job.width * channels
        for channel in range(0, channels, LANES):
            source, result = image + channel, job.result + channel
            for place in range(unit * job.result_width, (unit + 1) * job.result_width):
                top, down = _split(job.rows[place], job.height)
                left, across = _split(job.columns[place], job.width)
                value = _along(job, source, top, left, across)
                if down > 0:
                    value += splat(down) * (_along(job, source, top + 1, left, across) - value)
                store_part(result + place * channels, value, channels - channel)
