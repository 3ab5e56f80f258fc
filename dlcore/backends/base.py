"""What a backend provides. Nothing above this package knows which one it is using."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlcore.backends.host_memory import host_bytes_free
from dlcore.backends.memory import peak_live_bytes
from dlcore.backends.rows import Table
from dlcore.errors import OutOfMemoryError
from dlcore.ir.graph import Op, Primitive, Program, Spec
from dlcore.ir.layout import Shape

# Flat memory on a device. Only the backend that made one looks inside it.
Buffer = Any

# (a buffer for each input, a Python number for each number) -> a new buffer for each output.
# It may be called from any thread, and may return before the device has finished.
type Executable = Callable[[Sequence[Buffer], Sequence[float]], list[Buffer]]


def shown(nbytes: int) -> str:
    if nbytes >= 2**30:
        return f"{nbytes / 2**30:,.1f} GiB"
    return f"{nbytes / 2**20:,.0f} MiB" if nbytes >= 2**24 else f"{nbytes:,} bytes"


REENTERED = (
    "a signal handler cannot compute while the code that it interrupted is computing: "
    "set a flag in the handler, and act on it in your loop"
)


class AllocationError(OutOfMemoryError):
    """An allocation failed before anything was changed. A run that it stopped adds what it `needed`."""

    needed: int | None = None
    state_bytes = 0  # of all that the run updates

    @classmethod
    def of(cls, device: str, needed: int, free: int) -> "AllocationError":
        return cls(f"{device} is out of memory: {shown(needed)} more are needed, and {shown(free)} are free")


def is_registered(function: Any, primitive: Primitive) -> bool:
    """Whether a `singledispatch` function has an entry for a primitive."""
    return function.dispatch(type(primitive)) is not function.registry[object]


class Backend(ABC):
    name: str
    has_float64 = True
    precisions: tuple[str, ...] = ("float32",)  # those of `Program.precision` that make a difference
    # Whether reading a result waits for queued work, so that it is worth putting off.
    is_asynchronous = False
    gpu_index: int | None = None  # None where buffers lie in the host's memory

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """A copy of a C-contiguous array's bytes."""

    def borrow(self, array: np.ndarray) -> Buffer:
        """Like `upload`, but free to share memory: nothing changes either side while the buffer is in use.

        Borrowed buffers serve only as a program's first inputs. `Rows` of a table it keeps are arrays too.
        """
        return self.upload(array)

    def overwrite(self, buffer: Buffer, array: np.ndarray) -> Buffer:
        """Like `upload`, but free to reuse `buffer`, which is as large and which nothing else needs."""
        return self.upload(array)

    def keep(self, tables: Sequence[Table]) -> None:  # noqa: B027
        """Copies these to the device, if batches are better cut there and there is room to spare."""

    @abstractmethod
    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray:
        """A flat copy of the buffer, in memory order."""

    def host_array(self, buffer: Buffer, spec: Spec) -> np.ndarray | None:
        """The buffer itself as a flat array, if it lies in the host's memory."""
        return None

    def lend(self, buffer: Buffer, spec: Spec) -> Any:
        """On a GPU: a finished copy for another library, as an array that has `__dlpack__`."""
        raise NotImplementedError

    def take(self, foreign: Any, dtype_for: Callable[[np.dtype], str]) -> tuple[Buffer, Spec]:
        """On a GPU: a finished, row-major copy of another library's array there."""
        raise NotImplementedError

    @abstractmethod
    def bind(self, program: Program) -> Executable:
        """Chooses kernels and plans memory for a program in normal form."""

    def expect_repeats(self, executable: Any) -> None:  # noqa: B027
        """Says that a bound program is a compiled function's, and so is worth capturing as a graph."""

    def bytes_needed(self, program: Program, executable: Any) -> int:
        """What a run of a bound program takes beyond its inputs. By default, each value while it is live."""
        return peak_live_bytes(program)

    def bytes_held(self, executable: Any) -> int:
        """The size of the tables that a bound program keeps between runs, on the host or on the device."""
        return 0

    def bytes_to_fetch(self, buffer: Buffer) -> int:
        """What a run takes for an input that is not on the device yet."""
        return 0

    def bytes_free(self) -> int:
        """What a run can take, counting working memory that the backend holds and would use again."""
        return host_bytes_free()

    def implements(self, primitive: Primitive) -> bool:
        """Whether it has a kernel for a primitive. If not, it gets the decomposition, if there is one."""
        return False

    def substitute(self, program: Program) -> Program:
        """Replaces the operations that it fuses only at some shapes or precisions, before they decompose."""
        return program

    def backend_for(self, program: Program) -> "Backend":
        """Returns the backend that computes `program`: this one, or another that works on its buffers."""
        return self

    def takes_narrow(self, op: Op) -> bool:
        """Returns whether a kernel computes `op` on its narrow floats. If not, it is given float32."""
        return False

    def lower(self, program: Program, inference: bool) -> Program:
        """Replaces operations with the backend's own, before pointwise operations are fused.

        In `inference`, whatever depends only on weights is computed once, so preparing them is free.
        """
        return program

    def fuses_sum(self, shape: Shape, axes: Shape) -> bool:
        """Whether a floating `Elementwise` over `shape` can sum its results over `axes` itself."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware and library versions, for `dlcore doctor` and the benchmark."""

    def tuned_choices(self) -> str | None:
        """Names the choices of `dlcore tune` that are in force, on a device that can have any."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Backend":
        return self
