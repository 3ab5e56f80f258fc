"""The one inner loop behind every matrix product and convolution: a tile of sums held in registers.

    c[c_rows[m] + n] (+)= sum over i of a[a_rows[m] + a_columns[i]] * b[i * b_stride + n]

Since `a` is read through two tables, it can be a matrix, its transpose, or the patches of an image.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.emit import I64, Emitter
from dlcore.backends.cpu.kernels.lookahead import fetch_ahead
from dlcore.backends.cpu.kernels.vectors import instruction
from dlcore.backends.cpu.lowering.gemm import PanelGemm
from dlcore.backends.cpu.target import LANES, TILES
from dlcore.ir.dtypes import FLOAT32


def _emit_tile(emit: Emitter, height: int, vectors: int, per_lane: bool, job: PanelGemm) -> None:
    a, rows, a_columns, k, b, b_stride, c, outs, count, width, adds, _ = job
    builder = emit.builder
    # A short tile repeats its last row, and stores only the real ones.
    places = [emit.call("llvm.smin.i64", I64, I64(m), builder.sub(count, I64(1))) for m in range(height)]
    starts = [emit.at(a, builder.load(emit.at(rows, place))) for place in places]
    zero = emit.constant(0, FLOAT32)
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in range(height)]
    with emit.loop(k) as i:
        offset, b_row = (
            builder.load(emit.at(a_columns, i)),
            emit.at(b, builder.mul(i, b_stride)),
        )
        columns = [emit.load(emit.at(b_row, v * LANES)) for v in range(vectors)]
        for start, row_sums in zip(starts, sums, strict=True):
            factor = (emit.load if per_lane else emit.broadcast)(emit.at(start, offset))
            for column, cell in zip(columns, row_sums, strict=True):
                builder.store(emit.multiply_add(factor, column, builder.load(cell)), cell)

    def write_back(adding: bool) -> None:
        for m, row_sums in enumerate(sums):
            with builder.if_then(builder.icmp_signed("<", I64(m), count), likely=True):
                row = emit.at(c, builder.load(emit.at(outs, m)))
                for v, cell in enumerate(row_sums):
                    place, total = emit.at(row, v * LANES), builder.load(cell)
                    lanes = builder.sub(width, I64(v * LANES)) if v == vectors - 1 else None
                    emit.store(place, builder.fadd(total, emit.load(place)) if adding else total, count=lanes)

    with builder.if_else(builder.icmp_signed("!=", adds, I64(0))) as (adding, replacing):
        with adding:
            write_back(True)
        with replacing:
            write_back(False)


def panel_gemm(per_lane: bool) -> Callable[[PanelGemm], None]:
    """Builds the microkernel.

    With `per_lane`, each column reads its own element of A, as depthwise filters do.
    """
    shapes = [(1, TILES[1])] if per_lane else sorted(TILES.items())

    @instruction(types.int64)
    def tile(emit: Emitter, job: Any, done: Any) -> Any:
        """Runs the smallest tile that holds the rows left, or else the largest. Returns its height."""
        builder, whole = emit.builder, PanelGemm(*cgutils.unpack_tuple(emit.builder, job))
        rest = whole._replace(a_rows=emit.at(whole.a_rows, done), c_rows=emit.at(whole.c_rows, done))
        rest = rest._replace(rows=builder.sub(whole.rows, done))
        chosen, end = cgutils.alloca_once_value(builder, I64(0)), builder.append_basic_block()
        for vectors, heights in shapes:
            with builder.if_then(builder.icmp_signed("<=", rest.width, I64(vectors * LANES))):
                for height, smaller in zip(heights, (*heights[1:], 0), strict=True):
                    with builder.if_then(builder.icmp_signed(">", rest.rows, I64(smaller)), likely=True):
                        _emit_tile(emit, height, vectors, per_lane, rest)
                        builder.store(I64(height), chosen)
                        builder.branch(end)
        builder.branch(end)
        builder.position_at_end(end)
        return builder.load(chosen)

    @inlined
    def kernel(job: PanelGemm) -> None:
        done = 0
        while done < job.rows:
            fetch_ahead(job.upcoming, job.k * job.width // LANES)
            done += tile(job, done)

    return kernel
