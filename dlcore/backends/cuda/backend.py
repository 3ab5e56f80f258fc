"""The CUDA backend: turns a program into launches, and queues them on a device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from dlcore.backends.base import AllocationError, Backend, Buffer, Executable, is_registered
from dlcore.backends.cuda.lowering import rewrites
from dlcore.backends.cuda.lowering.algorithms import Library, candidates
from dlcore.backends.cuda.lowering.attention import FlashPrimitive, with_flash_attention
from dlcore.backends.cuda.lowering.gemm import Algorithm
from dlcore.backends.cuda.lowering.planner import plan_program
from dlcore.backends.cuda.lowering.registry import schedule
from dlcore.backends.cuda.lowering.timings import ConvPass, Timings
from dlcore.backends.cuda.runtime import (
    attention_trial,  # noqa: F401
    epilogue_trial,  # noqa: F401
    small_gemm_trial,  # noqa: F401
)
from dlcore.backends.cuda.runtime.cudnn_backstop import CudnnBackstop
from dlcore.backends.cuda.runtime.device import Device
from dlcore.backends.cuda.runtime.driver import TENSOR_CORE_CAPABILITY, driver_version
from dlcore.backends.cuda.runtime.executable import BoundProgram
from dlcore.backends.cuda.runtime.first_use import Verdicts
from dlcore.backends.cuda.runtime.queue import Queue
from dlcore.backends.cuda.runtime.staging import word_of
from dlcore.backends.cuda.runtime.tuning_file import TuningFile, fingerprint
from dlcore.backends.rows import Rows, Table
from dlcore.ir.dtypes import BFLOAT16, ITEMSIZE, numpy_dtype, stored_as
from dlcore.ir.graph import MAX_ELEMENTS, Op, Primitive, Program, Spec
from dlcore.ir.layout import Shape, adjacent_runs
from dlcore.version import __version__

# Of the free memory. A step that needs more than the rest still gets it, but other processes would not.
_SHARE_FOR_DATA = 0.5
# Data is converted in pieces of this size, so that a memory map is never in the host's memory whole.
_CHUNK_BYTES = 64 << 20


def _as_bits(array: np.ndarray) -> np.ndarray:
    return array.view(stored_as(array.dtype.name)) if array.itemsize == 2 else array


class CudaBackend(Backend):
    """A buffer is a flat device array in memory order. It has its own dtype, but for the narrow floats' bits.

    A borrowed one is the host's array itself, which the program that takes it sends along with its scalars.
    """

    is_asynchronous = True
    has_float64 = False
    library: Library | None = None
    on_pass: Callable[[ConvPass], None] | None = None  # sees each product and convolution that is lowered

    def __init__(self, device: Device) -> None:
        self.name = "cuda" if device.index == 0 else f"cuda:{device.index}"
        self.device, self.gpu_index = device, device.index
        self._queue, self._verdicts = Queue(self.name, device), Verdicts(self)
        self.capability = device.capability()
        if self.capability >= TENSOR_CORE_CAPABILITY:
            self.precisions = rewrites.PRECISIONS
            self.library = CudnnBackstop(self._queue)

    def upload(self, array: np.ndarray) -> Buffer:
        return self._queue.upload(_as_bits(array))

    def borrow(self, array: Any) -> Buffer:
        return array

    def overwrite(self, buffer: Buffer, array: np.ndarray) -> Buffer:
        """Graphs that froze the buffer's address stay valid."""
        self._queue.run(self.device.write, buffer, _as_bits(array).reshape(-1))
        return buffer

    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        if isinstance(buffer, np.ndarray | Rows):
            return np.asarray(buffer).flatten()
        return self._queue.run(self.device.read, buffer).view(numpy_dtype(spec.dtype))

    def lend(self, buffer: Buffer, spec: Spec) -> Any:
        from dlcore.backends.cuda.runtime import dlpack

        return self._queue.run(dlpack.lend, self.device, buffer, spec)

    def take(self, foreign: Any, dtype_for: Callable[[np.dtype], str]) -> tuple[Buffer, Spec]:
        from dlcore.backends.cuda.runtime import dlpack

        return self._queue.run(dlpack.take, self.device, foreign, dtype_for)

    def keep(self, tables: Sequence[Table]) -> None:
        for table in tables:
            if len(table.array) <= MAX_ELEMENTS:  # Rows are counted in 32 bits, and their elements in 64.
                with suppress(AllocationError):
                    self._queue.run(self._keep, table)

    def _keep(self, table: Table) -> None:
        memory, table.buffer = table.buffer, None  # One that is kept already is filled again where it lies.
        word, rows = word_of(table), max(1, _CHUNK_BYTES // table.row_bytes)
        if memory is None:
            if table.nbytes > _SHARE_FOR_DATA * self.device.bytes_free():
                return
            memory = self.device.allocate(table.nbytes // ITEMSIZE[word], word)
        for first in range(0, len(table.array), rows):
            chunk = table.convert(table.array[first : first + rows]).reshape(-1).view(word)
            self.device.write(self.device.carve(memory, first * table.row_bytes, chunk.size, word), chunk)
        table.backend, table.buffer = self, memory
        self._queue.tables.add(table)

    def implements(self, primitive: Primitive) -> bool:
        return is_registered(schedule, primitive)

    def substitute(self, program: Program) -> Program:
        has_tensor_cores = BFLOAT16 in self.precisions
        return with_flash_attention(program, self._verdicts.vetted) if has_tensor_cores else program

    def takes_narrow(self, op: Op) -> bool:
        if isinstance(op.primitive, FlashPrimitive):
            return True
        return BFLOAT16 in self.precisions and rewrites.takes_bfloat16(op)

    def lower(self, program: Program, inference: bool) -> Program:
        return rewrites.lower(program, self._algorithm_for, has_tensor_cores=BFLOAT16 in self.precisions)

    def _algorithm_for(self, op: Primitive, precision: str, wants_moments: bool) -> Algorithm:
        layer = ConvPass(op, precision, wants_moments)
        if self.on_pass:
            self.on_pass(layer)
        return self.choose(layer, self._tuned)

    def choose(self, layer: ConvPass, timings: Timings) -> Algorithm:
        """Returns the first candidate that passes its first-use check, given the user's `timings`."""
        options = candidates(layer, self.capability, self.library, timings)
        return next(filter(None, map(self._verdicts.vetted, options)))

    @cached_property
    def machine(self) -> dict[str, str]:
        """The GPU and the versions that timings hold for."""
        return self.describe() | {"driver": str(driver_version()), "dlcore": __version__}

    @property
    def tuning_file(self) -> TuningFile:
        return TuningFile(self.machine)

    @cached_property
    def _tuned(self) -> Timings:
        """They are read once, so that tuning meanwhile changes no process that is under way."""
        return self.tuning_file.read()

    def tuned_choices(self) -> str:
        return fingerprint(self._tuned) if self._tuned else "none"

    def bind(self, program: Program) -> Executable:
        program = rewrites.after_fusion(program, self._verdicts.vetted)
        return BoundProgram(program, plan_program(program), self._queue)

    def expect_repeats(self, executable: BoundProgram) -> None:
        executable.is_repeated = True

    def bytes_needed(self, program: Program, executable: BoundProgram) -> int:
        return executable.bytes_needed

    def bytes_held(self, executable: BoundProgram) -> int:
        return executable.table_bytes

    def bytes_to_fetch(self, buffer: Buffer) -> int:
        """A table may have to give way, so its rows count as if they came from the host."""
        if not isinstance(buffer, np.ndarray | Rows):
            return 0
        nbytes = buffer.size * buffer.dtype.itemsize
        return nbytes + self.device.bytes_to_send(nbytes)

    def bytes_free(self) -> int:
        kept = sum(table.nbytes for table in self._queue.tables if table.buffer is not None)
        return self._queue.run(self.device.bytes_free) + self._queue.arena.nbytes + kept

    def fuses_sum(self, shape: Shape, axes: Shape) -> bool:
        return len(adjacent_runs(shape, axes)) == 1

    def synchronize(self) -> None:
        self._queue.run(self.device.synchronize)

    def describe(self) -> dict[str, str]:
        return self._queue.run(self.device.describe) | {"precisions": ", ".join(self.precisions)}
