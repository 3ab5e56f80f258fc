"""The steps of an LSTM and of its gradient: the register tile, then the cell's formula."""

from typing import Any

from numba import int64
from numba.core import cgutils

from dlcore.backends.cpu.kernels.building import inlined
from dlcore.backends.cpu.kernels.copies import copy_run
from dlcore.backends.cpu.kernels.emit import I64, Emitter
from dlcore.backends.cpu.kernels.gemm import locate, new_rows
from dlcore.backends.cpu.kernels.vectors import call_back, instruction
from dlcore.backends.cpu.lowering.gemm import K_BLOCK, ROW_BLOCK, PanelGemm
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.lowering.recurrent import (
    BackwardSweep,
    ForwardSweep,
    LstmBackward,
    LstmForward,
    TimeLoop,
)
from dlcore.backends.cpu.target import LANES
from dlcore.ir.formula import Formula
from dlcore.ir.recurrent import CELL, CELL_GRAD, GATES


def _cells(formula: Formula) -> Any:
    """Returns a function that applies a cell's formula to `count` hidden units. A target may be a source."""

    @instruction()
    def apply(emit: Emitter, active: Any, count: Any, sources: Any, targets: Any) -> None:
        builder = emit.builder
        is_active = emit.splat(builder.icmp_signed("!=", active, I64(0)))
        with emit.loop(count, LANES) as unit:
            inputs = [emit.load(emit.at(source, unit)) for source in cgutils.unpack_tuple(builder, sources)]
            results = emit.formula(formula, [is_active, *inputs])
            for target, result in zip(cgutils.unpack_tuple(builder, targets), results, strict=True):
                emit.store(emit.at(target, unit), result, count=builder.sub(count, unit))

    return apply


_cell, _cell_grad = _cells(CELL), _cells(CELL_GRAD)


@inlined
def _each_gate(first: Any, hidden: int) -> Any:
    return first, first + hidden, first + 2 * hidden, first + 3 * hidden


@inlined
def _step(loop: TimeLoop, phase: int) -> int:
    return loop.first_step + phase * loop.direction


@inlined
def _forward_cells(loop: TimeLoop, a: LstmForward, phase: int, sample: int, unit: int, count: int) -> None:
    """Finishes the step before `phase`, which gives the state that its own step starts from."""
    size, step = loop.hidden, _step(loop, phase - 1)
    state, row = sample * size + unit, sample * loop.steps + step
    here, ahead = row * size + unit, (row + loop.direction) * size + unit
    h, c = (a.all_h + ahead, a.all_c + ahead) if phase < loop.steps else (a.last_h + state, a.last_c + state)
    if phase == 0:
        copy_run(a.first_h + state, h, count)
        copy_run(a.first_c + state, c, count)
    else:
        gates = _each_gate(a.gates + (row * GATES * size + unit), size)
        sources = (a.all_h + here, a.all_c + here, *gates, *_each_gate(a.bias + unit, size))
        _cell(step < loop.lengths[sample], count, sources, (h, c, a.output + here, *gates))


@inlined
def _backward_cells(loop: TimeLoop, a: LstmBackward, phase: int, sample: int, unit: int, count: int) -> None:
    if phase < loop.steps:
        size, step = loop.hidden, _step(loop, phase)
        state, row = sample * size + unit, sample * loop.steps + step
        here, wide = row * size + unit, row * GATES * size + unit
        carried = a.h_grad + state, a.c_grad + state
        arriving = carried if phase else (a.last_h_grad + state, a.last_c_grad + state)
        sources = (*arriving, a.grad + here, a.all_c + here, *_each_gate(a.gates + wide, size))
        targets = (*carried, *_each_gate(a.gates_grad + wide, size))
        _cell_grad(step < loop.lengths[sample], count, sources, targets)


@inlined
def _multiply(span: Span, loop: TimeLoop, phase: int, samples: Any, panels: Any, a: Any, c: Any) -> None:
    """Adds `a` times some panels to `c`, for the samples that are active in the step before `phase`.

    `samples` is (first, last), `panels` (first, count, stride), and `c` (data, sample stride, step stride).
    """
    b, step, a_rows, rows = loop.weight, _step(loop, phase - 1), new_rows(), int64(0)
    c_rows = a_rows + ROW_BLOCK
    for sample in range(samples[0], samples[1]):
        if step < loop.lengths[sample]:
            a_rows[rows], c_rows[rows] = (sample * loop.steps + step) * b.k, sample * c[1] + step * c[2]
            rows += 1
    for turn in range(panels[1]):
        # To and fro, so that a weight too large for the cache starts with the part that is still there.
        _, group, column, width, data = locate(
            b, panels[0] + panels[2] * (panels[1] - 1 - turn if phase % 2 else turn)
        )
        target = c[0] + (group * b.columns + column)
        for first in range(0, b.k, K_BLOCK):
            left = a + first, a_rows, loop.a_columns, min(b.k - first, K_BLOCK)
            right = data + first * b.width, b.width, target, c_rows
            call_back(loop.microkernel, PanelGemm(*left, *right, rows, width, int64(1), span.upcoming))


def _time_loop(cells: Any) -> Any:
    @inlined
    def run(span: Span, loop: TimeLoop, arrays: Any, a: Any, c: Any) -> None:
        b, unit = loop.weight, span.first
        while unit < span.last:
            if loop.by_panel:
                block, panel = divmod(unit, b.per_group)
                samples = block * loop.block, min((block + 1) * loop.block, loop.samples)
                _, _, column, width, _ = locate(b, panel)
                panels, unit = (panel, b.groups, b.per_group), unit + 1
            else:
                samples, column, width = (unit, min(unit + loop.block, span.last)), int64(0), loop.hidden
                panels, unit = (int64(0), b.per_group, int64(1)), samples[1]
            for phase in range(loop.first_phase, loop.last_phase):
                if loop.first_product <= phase <= loop.last_product:
                    _multiply(span, loop, phase, samples, panels, a, c)
                for sample in range(samples[0], samples[1]):
                    cells(loop, arrays, phase, sample, column, width)

    return run


_run_forward, _run_backward = _time_loop(_forward_cells), _time_loop(_backward_cells)


def forward(span: Span, job: ForwardSweep) -> None:
    loop, arrays = job
    width = GATES * loop.hidden
    _run_forward(span, loop, arrays, arrays.all_h, (arrays.gates, loop.steps * width, width))


def backward(span: Span, job: BackwardSweep) -> None:
    loop, arrays = job
    _run_backward(span, loop, arrays, arrays.gates_grad, (arrays.h_grad, loop.hidden, int64(0)))
