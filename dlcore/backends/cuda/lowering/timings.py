"""Names convolutions and their algorithms in a table of timings, and reads the committed table."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.implicit_gemm import ImplicitGemmConv
from dlcore.backends.cuda.target import Version

# For each `ConvPass.key`, the microseconds of each algorithm, by its `label_of`.
type Timings = Mapping[str, Mapping[str, float]]

# For each architecture, the `machine` that measured it and its `timings`. `bench.gpu_check tune` writes it.
COMMITTED = Path(__file__).with_name("timings.json")


class ConvPass(NamedTuple):
    """One pass of one convolution, as a program asks for it."""

    op: Any
    precision: str
    wants_moments: bool = False

    @property
    def key(self) -> str:
        """Its name in a table. Batch sizes share one entry up to the next power of two."""
        conv = self.op.conv
        rows, columns = conv.rows, conv.columns
        images = f"{1 << (conv.batch - 1).bit_length()}x{conv.in_channels}x{rows.size}x{columns.size}"
        parts = [
            f"{type(self.op).__name__} {self.precision} {images}",
            f"to {conv.out_channels}x{rows.out}x{columns.out}",
        ]
        for name, usual in (("kernel_size", None), ("stride", 1), ("pad", 0), ("dilation", 1)):
            sizes = getattr(rows, name), getattr(columns, name)
            parts += ["{} {}x{}".format(name.removesuffix("_size"), *sizes)] * (sizes != (usual, usual))
        parts += [f"groups {conv.groups}"] * (conv.groups > 1) + ["with moments"] * self.wants_moments
        return " ".join(parts)


def label_of(how: Algorithm) -> str:
    """Returns an algorithm's name in a table. A label is only ever compared, so no file can make a kernel."""
    if not isinstance(how, ImplicitGemmConv):
        return type(how).__name__
    tile = how.tile
    label = f"{type(how).__name__} {tile.m}x{tile.n} warps {tile.warps_m}x{tile.warps_n} stages {tile.stages}"
    return label + f" wgmma {tile.in_flight}" * tile.wgmma + f" waves {tile.waves:g}" * (tile.waves != 1)


def architecture_name(capability: Version) -> str:
    return "sm_{}{}".format(*capability)


@cache
def committed_timings(capability: Version) -> Timings:
    """Returns what the project has measured on an architecture, which may be nothing."""
    table = json.loads(COMMITTED.read_text("utf-8"))
    return table.get(architecture_name(capability), {}).get("timings", {})
