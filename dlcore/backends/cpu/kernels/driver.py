"""Runs a program's stages on the pool's threads, without returning to Python between them.

Each thread starts on its own share of a stage's pieces, which keeps data in the cache that last used it,
and then helps with the others'. No thread waits for another to arrive, only for a piece to end.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dlcore.backends.cpu.kernels.building import compiled, inlined, reader
from dlcore.backends.cpu.kernels.emit import I8, I32, I64, Emitter
from dlcore.backends.cpu.kernels.lookahead import new_upcoming, plan_lookahead
from dlcore.backends.cpu.kernels.vectors import (
    address_of,
    call_kernel,
    instruction,
    pointer_cast,
    stack_array,
)
from dlcore.backends.cpu.lowering.jobs import Span
from dlcore.backends.cpu.tables import (
    ASLEEP,
    FRAME,
    INSIDE,
    LINE,
    MAX_WORDS,
    OPEN,
    SCRATCH_BASE,
    SERIAL,
    YIELD,
    CallRow,
    FrameHeader,
    StageRow,
    Word,
)
from dlcore.backends.cpu.target import IS_X86

_SPINS_BEFORE_YIELD = 256
_SPINS_BEFORE_SLEEP = 4096  # Most are yields, so this is a millisecond or two.
_FLUSH_SUBNORMALS = 0x8040  # x86's FTZ and DAZ bits: some chips are many times slower on subnormals.

_SPAN, _STAGE, _CALL, _WORD = (len(row._fields) for row in (Span, StageRow, CallRow, Word))
read_header, read_stage, read_call, read_word = map(reader, (FrameHeader, StageRow, CallRow, Word))
new_words, as_words = stack_array(types.int64, _SPAN + MAX_WORDS), pointer_cast(types.int64)


@instruction(types.int64)
def atomic_add(emit: Emitter, pointer: Any, amount: Any) -> Any:
    """Returns the value before."""
    return emit.builder.atomic_rmw("add", pointer, amount, "seq_cst")


@instruction(types.int64)
def atomic_load(emit: Emitter, pointer: Any) -> Any:
    return emit.builder.load_atomic(pointer, "seq_cst", 8)


@instruction()
def atomic_store(emit: Emitter, pointer: Any, value: Any) -> None:
    emit.builder.atomic_rmw("xchg", pointer, value, "seq_cst")


@instruction()
def wait(emit: Emitter, spins: Any, yield_function: Any) -> None:
    """Spins at first, then lets other threads have the core: there may be more of them than cores."""
    builder = emit.builder
    with builder.if_else(builder.icmp_signed("<", spins, I64(_SPINS_BEFORE_YIELD))) as (briefly, longer):
        with briefly:
            if IS_X86:
                emit.call("llvm.x86.sse2.pause", ir.VoidType())
        with longer:
            builder.call(builder.inttoptr(yield_function, ir.FunctionType(I32, []).as_pointer()), [])


@instruction(types.int64)
def swap_float_mode(emit: Emitter, keep: Any, add: Any) -> Any:
    """Sets x86's floating-point control word to `old & keep | add`, and returns the old one."""
    if not IS_X86:
        return I64(0)
    builder = emit.builder
    cell = cgutils.alloca_once(builder, I32)
    emit.call("llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(cell, I8.as_pointer()))
    old = builder.zext(builder.load(cell), I64)
    builder.store(builder.trunc(builder.or_(builder.and_(old, keep), add), I32), cell)
    emit.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(cell, I8.as_pointer()))
    return old


@compiled
def run_piece(frame: Any, stage: StageRow, piece: int, scratch: int) -> None:
    words, upcoming = new_words(), new_upcoming()
    rounds = (stage.items + stage.round - 1) // stage.round
    start = piece * rounds // stage.pieces * stage.round
    stop = min((piece + 1) * rounds // stage.pieces * stage.round, stage.items)
    first = start
    while first < stop:
        last = min(first + stage.round * stage.call_rounds, stop)
        plan_lookahead(frame, stage, last, upcoming)
        for position in range(stage.call_count):
            call = read_call(stage.calls + position * _CALL)
            words[0], words[1] = first * call.units_per_item, last * call.units_per_item
            words[2], words[3], words[4], words[5] = piece, first == start, last == stop, address_of(upcoming)
            for i in range(call.word_count):
                word = read_word(call.words + i * _WORD)
                base = scratch if word.base == SCRATCH_BASE else frame[word.base]
                words[_SPAN + i] = base + word.offset - first * word.stride
            call_kernel(call.function, words)
        first = last


@compiled
def run_stages(control: Any, frame: Any, thread: int) -> None:
    run = read_header(frame)
    scratch = run.scratch + thread * run.scratch_stride
    float_mode = swap_float_mode(-1, _FLUSH_SUBNORMALS)
    for number in range(run.stage_count):
        stage = read_stage(run.stages + number * _STAGE)
        done = run.counters + number * (run.threads + 1) * LINE
        # A serial stage always goes to the caller's thread, where the one before it left its data.
        for turn in range(run.threads if stage.pieces > 1 else 1 if thread == 0 else 0):
            owner = (thread + turn) % run.threads
            start = (owner * stage.pieces + run.threads - 1) // run.threads
            stop = ((owner + 1) * stage.pieces + run.threads - 1) // run.threads
            taken = done + (owner + 1) * LINE
            while start + atomic_load(taken) < stop:
                piece = start + atomic_add(taken, 1)
                if piece < stop:
                    run_piece(frame, stage, piece, scratch)
                    atomic_add(done, 1)
        spins = 0
        while atomic_load(done) < stage.pieces:
            wait(spins, control[YIELD])
            spins += 1
    swap_float_mode(0, float_mode)


@inlined
def lead(control: Any, frame: Any) -> None:
    run = read_header(frame)
    for counter in range(run.stage_count * (run.threads + 1)):
        run.counters[counter * LINE] = 0
    if run.threads > 1:
        control[FRAME] = address_of(frame)
        control[SERIAL] += 1
        atomic_store(control + OPEN, control[SERIAL])
    run_stages(control, frame, 0)
    if run.threads > 1:
        atomic_store(control + OPEN, 0)
        spins = 0
        while atomic_load(control + INSIDE):  # The frame must outlast every reader.
            wait(spins, control[YIELD])
            spins += 1


@inlined
def serve(control: Any, thread: int) -> None:
    served, spins = 0, 0
    while spins < _SPINS_BEFORE_SLEEP:
        serial = atomic_load(control + OPEN)
        if serial != 0 and serial != served:
            atomic_add(control + INSIDE, 1)
            if (
                atomic_load(control + OPEN) == serial
                and thread < read_header(as_words(control[FRAME])).threads
            ):
                run_stages(control, as_words(control[FRAME]), thread)
                spins = 0
            atomic_add(control + INSIDE, -1)
            served = serial
        wait(spins, control[YIELD])
        spins += 1
    # Here and not in Python, where the caller may hold the interpreter's lock until its next run has begun.
    atomic_store(control + ASLEEP, 1)


def drive(control: Any, frame: Any, thread: int) -> None:
    """Thread 0 runs the program in `frame`. Any other helps with programs until none has come for a while."""
    if thread == 0:
        lead(control, frame)
    else:
        serve(control, thread)
