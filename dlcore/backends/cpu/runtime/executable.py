"""Plans a schedule's memory, and writes the tables that the native driver follows."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlcore.backends.cpu.lowering.jobs import CACHED_BYTES, KernelRef, PiecesOf, Ref, Scratch
from dlcore.backends.cpu.runtime import library
from dlcore.backends.cpu.runtime.buffers import ALIGNMENT, HostBuffer
from dlcore.backends.cpu.runtime.pool import ThreadPool
from dlcore.backends.cpu.runtime.schedule import Stage
from dlcore.backends.cpu.tables import (
    ARENA_BASE,
    FRAME_BASE,
    MAX_STREAMS,
    MAX_WORDS,
    SCRATCH_BASE,
    ZERO_BASE,
    CallRow,
    FrameHeader,
    StageRow,
    Word,
)
from dlcore.backends.cpu.target import SLACK
from dlcore.backends.memory import NUMBER_BYTES, Lifetime, NumberPacker, ceil_div, plan_arena, round_up
from dlcore.ir.dtypes import ITEMSIZE
from dlcore.ir.graph import Program, Value

_HEADER_WORDS = len(FrameHeader._fields)


class CpuExecutable:
    """A whole program that runs in one native call."""

    def __init__(
        self, program: Program, stages: list[Stage], pool: ThreadPool, reduced: Sequence[Value] = ()
    ) -> None:
        """`reduced` are the values that MPI will sum, and whose locations the host therefore needs."""
        self.pool, self.stages = pool, stages
        self.output_bytes = [value.spec.nbytes for value in program.outputs]
        self.is_parallel = any(stage.pieces > 1 for stage in stages)
        external = [*program.inputs, *program.outputs]
        self._frame = (ctypes.c_int64 * (_HEADER_WORDS + len(external) + len(program.scalars) + 16))()
        self._pack = NumberPacker(program.scalars, _HEADER_WORDS + len(external)).pack_into
        self.frame_address = ctypes.addressof(self._frame)

        locations = {value: Word(_HEADER_WORDS + position, 0, 0) for position, value in enumerate(external)}
        for position, number in enumerate(program.scalars, _HEADER_WORDS + len(external)):
            locations[number] = Word(FRAME_BASE, position * NUMBER_BYTES, 0)
        layout = _MemoryPlan(stages, locations)
        self.reduced = [layout.locations[value] for value in reduced]
        self.arena_bytes, self.scratch_bytes = layout.arena_bytes, layout.scratch_bytes
        self.padded_bytes = [round_up(n + SLACK, ALIGNMENT) for n in (self.arena_bytes, self.scratch_bytes)]
        self._tables: list[np.ndarray] = []
        words = [word for stage in stages for job in stage.jobs for word in (job.kernel, *job.words)]
        functions = library.addresses(word for word in words if isinstance(word, KernelRef))
        self.stage_table = self._keep([self._stage_row(stage, layout, functions) for stage in stages])

    @property
    def table_bytes(self) -> int:
        """The size of its tables. Most is in offset tables, which have an entry for each output pixel."""
        return sum({id(table): table.nbytes for table in self._tables}.values())

    def __call__(self, inputs: Sequence[Any], scalars: Sequence[float]) -> list[HostBuffer]:
        outputs = list(map(HostBuffer, self.output_bytes))
        addresses = [buffer.address for buffer in (*inputs, *outputs)]
        pool = self.pool
        with pool.lock:
            self._pack(self._frame, *pool.frame_header(self), *addresses, *scalars)
            self._run()
        return outputs

    def _run(self) -> None:
        self.pool.run(self.frame_address)

    def _keep(self, rows: Any) -> int:
        self._tables.append(np.ascontiguousarray(rows))
        return self._tables[-1].ctypes.data

    def _word(self, argument: Any, layout: "_MemoryPlan", functions: dict[KernelRef, int]) -> Word:
        if isinstance(argument, np.ndarray):
            return Word(ZERO_BASE, self._keep(argument), 0)
        return layout.word(functions[argument] if isinstance(argument, KernelRef) else argument)

    def _stage_row(self, stage: Stage, layout: "_MemoryPlan", functions: dict[KernelRef, int]) -> StageRow:
        calls = []
        for job in stage.jobs:
            words = [self._word(word, layout, functions) for word in job.words]
            assert len(words) < MAX_WORDS
            calls.append(
                CallRow(functions[job.kernel], self._keep(words), len(words), job.units // stage.items)
            )
        call_rounds = 1 if stage.is_chain else ceil_div(stage.items, stage.round)
        streams = layout.streams(stage)[:MAX_STREAMS] if stage.is_chain else []
        sizes = stage.items, stage.round, stage.pieces, call_rounds
        return StageRow(self._keep(calls), len(calls), *sizes, self._keep(streams), len(streams))


class _MemoryPlan:
    """Locates each buffer: in the caller's memory, in the arena, or in a thread's scratch memory."""

    def __init__(self, stages: list[Stage], external: dict[Value, Word]) -> None:
        self.locations: dict[Any, Word] = dict(external)
        self.pieces: dict[Value, int] = {}
        uses: dict[Value, list[tuple[int, int, Ref]]] = defaultdict(list)
        for number, stage in enumerate(stages):
            for position, job in enumerate(stage.jobs):
                for ref in job.refs:
                    if ref.writes:
                        self.pieces[ref.value] = stage.pieces
                    if ref.value not in external:
                        uses[ref.value].append((number, position, ref))

        shared: dict[Value, Lifetime] = {}
        private: list[dict[Any, Lifetime]] = [_scratch_lifetimes(stage) for stage in stages]
        strides: dict[Any, int] = defaultdict(int)
        for value, ((first, first_job, _), *_) in uses.items():
            (last, last_job, _), stage = uses[value][-1], stages[first]
            if first == last and stage.is_chain and all(ref.by_sample for _, _, ref in uses[value]):
                strides[value] = value.spec.nbytes // stage.items
                private[first][value] = Lifetime(strides[value] * stage.round, first_job, last_job)
            else:
                shared[value] = Lifetime(value.spec.nbytes, first, last)

        offsets, self.arena_bytes = plan_arena(shared, ALIGNMENT)
        self.locations |= {value: Word(ARENA_BASE, offset, 0) for value, offset in offsets.items()}
        self.scratch_bytes = 0
        for lifetimes in private:
            offsets, size = plan_arena(lifetimes, ALIGNMENT)
            self.locations |= {
                key: Word(SCRATCH_BASE, offset, strides[key]) for key, offset in offsets.items()
            }
            self.scratch_bytes = max(self.scratch_bytes, size)

    def streams(self, stage: Stage) -> list[Word]:
        """Returns the shared buffers that a chain walks through, whose next samples are prefetched."""
        values = dict.fromkeys(ref.value for job in stage.jobs for ref in job.refs if ref.by_sample)
        shared = [value for value in values if self.locations[value].base != SCRATCH_BASE]
        streams = [
            self.locations[value]._replace(stride=value.spec.nbytes // stage.items) for value in shared
        ]
        # More than this would push out of the cache what the present round still needs.
        return streams if stage.round * sum(word.stride for word in streams) <= CACHED_BYTES else []

    def word(self, argument: Any) -> Word:
        if isinstance(argument, Ref):
            base, offset, stride = self.locations[argument.value]
            return Word(base, offset + argument.offset * ITEMSIZE[argument.value.dtype], stride)
        if isinstance(argument, Scratch):
            return self.locations[argument]
        return Word(ZERO_BASE, self.pieces[argument.value] if isinstance(argument, PiecesOf) else argument, 0)


def _scratch_lifetimes(stage: Stage) -> dict[Any, Lifetime]:
    return {
        word: Lifetime(4 * word.floats, *((0, len(stage.jobs)) if word.kept else (position, position)))
        for position, job in enumerate(stage.jobs)
        for word in job.words
        if isinstance(word, Scratch)
    }
