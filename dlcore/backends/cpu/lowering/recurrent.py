"""The LSTM and its gradient.

Samples are independent, so a thread takes a few through all the steps and waits for no one. Where the hidden
weight overflows a core's cache, each step is a stage instead, and threads share the weight's panels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dlcore.backends.cpu.lowering import gemm, matmul
from dlcore.backends.cpu.lowering.gemm import CACHED_FLOATS, ROW_BLOCK, CpuAlgorithm, MatrixB, evenly
from dlcore.backends.cpu.lowering.jobs import Callback, Floats, Ints, Job, jobs_for, reads, writes
from dlcore.backends.cpu.target import LANES, TILE_ROWS, TILES
from dlcore.backends.memory import ceil_div
from dlcore.ir.graph import Primitive, Spec, Value
from dlcore.ir.primitives import MatMul
from dlcore.ir.recurrent import CELL, CELL_GRAD, GATES, Lstm, Recurrence

_CACHED_WEIGHT = 3 * CACHED_FLOATS // 2
_MANY_SAMPLES = 2 * ROW_BLOCK  # enough to give each core a block that repays reading the whole weight


class LstmForward(NamedTuple):
    bias: Floats
    first_h: Floats
    first_c: Floats
    output: Floats
    last_h: Floats
    last_c: Floats
    gates: Floats  # They start as the input's projection.
    all_h: Floats
    all_c: Floats


class LstmBackward(NamedTuple):
    grad: Floats
    last_h_grad: Floats
    last_c_grad: Floats
    gates: Floats
    all_c: Floats
    gates_grad: Floats
    h_grad: Floats  # These two carry the gradient from step to step.
    c_grad: Floats


class TimeLoop(NamedTuple):
    """Describes an LSTM's loop. Phase `p`, of `steps + 1`, runs the GEMM of the step before, then the cells.

    A unit is a sample or, `by_panel`, a panel's width of hidden units for a `block` of samples.
    """

    microkernel: Callback
    weight: MatrixB
    a_columns: Ints  # 0, 1, 2, ...
    lengths: Ints
    samples: int
    steps: int
    hidden: int
    first_step: int
    direction: int
    block: int
    by_panel: int
    first_phase: int
    last_phase: int
    first_product: int  # the first and last phases that multiply
    last_product: int


class ForwardSweep(NamedTuple):
    loop: TimeLoop
    arrays: LstmForward


class BackwardSweep(NamedTuple):
    loop: TimeLoop
    arrays: LstmBackward


@dataclass(frozen=True)
class HiddenWeight(CpuAlgorithm):
    """Packs the hidden weight for one pass."""

    is_forward: bool
    hidden: int
    by_panel: bool

    @staticmethod
    def suiting(op: Recurrence, weight: Value, samples: int) -> "HiddenWeight":
        by_panel = weight.size > _CACHED_WEIGHT and samples < _MANY_SAMPLES
        return HiddenWeight(isinstance(op, Lstm), weight.shape[1], by_panel)

    @property
    def panels(self) -> MatrixB:
        size = self.hidden
        if not self.is_forward:
            return gemm.panels_of(evenly(size), (1, GATES * size, size), 1, 0)
        # A cell needs the same columns of every gate.
        groups, columns = (GATES, size) if self.by_panel else (1, GATES * size)
        return gemm.panels_of(evenly(1), (groups, size, columns), size, columns * size)

    @property
    def prepared_size(self) -> int:
        return self.panels.packed_size

    def prepare(self, b: Value, prepared: Value) -> list[Job]:
        return [gemm.pack(self.panels, b, prepared)]

    def block(self, samples: int) -> int:
        """How many samples go through a step together."""
        if self.by_panel:
            return ceil_div(ceil_div(samples, ceil_div(samples, ROW_BLOCK)), 2) * 2
        if self.prepared_size > _CACHED_WEIGHT:
            return 2 * TILE_ROWS
        tall, short, *_ = TILES[self.panels.width // LANES]
        # Short tiles are slower, but few blocks of tall ones would give the threads unequal shares.
        return tall if samples >= 16 * tall else short * max(1, samples // (8 * short))


def projection(x: Value, weight: Value, inference: bool) -> CpuAlgorithm:
    samples, steps, width = x.shape
    return matmul.algorithm(MatMul(transpose_b=True), (samples * steps, width), weight.shape, inference)


@dataclass(frozen=True)
class Prepared(Primitive):
    """Runs a recurrence on weights that these algorithms have packed."""

    op: Recurrence
    weight: HiddenWeight
    projection: CpuAlgorithm | None
    outputs: tuple[Spec, ...]
    skips_edge: bool  # The first h is zero or, in the gradient, no one wants its gradient.

    def specs(self, *inputs: Value) -> Sequence[Spec]:
        return self.outputs


def _by_sample(read: Sequence[Value], written: Sequence[Value], by_sample: bool) -> list[Any]:
    return [*(reads(x, by_sample) for x in read), *(writes(y, by_sample) for y in written)]


@jobs_for.register
def _recurrence(op: Prepared, *values: Value) -> list[Job]:
    by_sample = not op.weight.by_panel
    if op.projection is None:
        grad, h_grad, c_grad, weight, gates, all_c, lengths, *outputs = values
        backward = LstmBackward(*_by_sample([grad, h_grad, c_grad, gates, all_c], outputs, by_sample))
        return _sweeps(op, weight, lengths, gates.shape[1], backward)
    x, input_weight, weight, bias, h, c, lengths, *outputs = values
    # To the product, each step is a sample.
    jobs = op.projection.apply(x, input_weight, outputs[3])
    jobs = [replace(job, samples=x.shape[0]) if job.samples else job for job in jobs]
    forward = LstmForward(reads(bias), *_by_sample([h, c], outputs, by_sample))
    return jobs + _sweeps(op, weight, lengths, x.shape[1], forward)


def _sweeps(op: Prepared, weight: Value, lengths: Value, steps: int, arrays: Any) -> list[Job]:
    form, samples = op.weight, lengths.size
    panels, block = form.panels.packed_in(reads(weight)), form.block(samples)
    order = op.op.order(steps)[:: 1 if form.is_forward else -1]
    loop = TimeLoop(
        gemm.microkernel(),
        panels,
        np.arange(panels.k),
        reads(lengths, by_sample=not form.by_panel),
        samples,
        steps,
        form.hidden,
        order.start,
        order.step,
        max(block, TILE_ROWS // 2),  # A chain may bring more samples than it was asked for.
        form.by_panel,
        0,
        steps + 1,
        1 + (op.skips_edge and form.is_forward),
        steps - (op.skips_edge and not form.is_forward),
    )
    name, kind, cell = (
        ("forward", ForwardSweep, CELL) if form.is_forward else ("backward", BackwardSweep, CELL_GRAD)
    )
    cycles = (max(samples, 4) * weight.size + samples * form.hidden * cell.cost) / (2 * LANES)
    if not form.by_panel:
        return [Job(f"recurrent.{name}", kind(loop, arrays), samples, steps * cycles, (), samples, block)]
    units = ceil_div(samples, block) * panels.per_group
    phases = (loop._replace(first_phase=phase, last_phase=phase + 1) for phase in range(steps + 1))
    return [Job(f"recurrent.{name}", kind(phase, arrays), units, cycles) for phase in phases]
