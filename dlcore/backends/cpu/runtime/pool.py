"""The thread pool that runs programs, and the arena that all programs share.

Numba's own threading layers would do less well here: one dies in a forked child, and another aborts when
two threads call it and takes longer to wake than a small step takes to run.
"""

import ctypes
import os
import sys
import threading
from typing import Any

from dlcore.backends.cpu.lowering.jobs import KernelRef
from dlcore.backends.cpu.runtime import library
from dlcore.backends.cpu.runtime.buffers import new_block
from dlcore.backends.cpu.tables import ASLEEP, CONTROL_WORDS, LINE, YIELD
from dlcore.backends.threads import get_num_threads

_Native = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)
_DRIVER = KernelRef("driver.drive", tuple)


def _yield_function() -> int:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


class ThreadPool:
    """Runs one program at a time, under `lock`. Idle workers spin for a moment, then sleep."""

    def __init__(self) -> None:
        self._drive = _Native(library.addresses([_DRIVER])[_DRIVER])
        self._result = (ctypes.c_int64 * 2)()  # Where Numba's calling convention puts a result.
        self._result_address = ctypes.addressof(self._result)
        self._memory, self._address = new_block(0)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.Lock()
        self._threads = 1
        self._wakeups: list[threading.Lock] = []
        self._control = (ctypes.c_int64 * CONTROL_WORDS)()
        self._control[YIELD] = _yield_function()
        self._control_address = ctypes.addressof(self._control)

    @property
    def nbytes(self) -> int:
        return len(self._memory)

    def frame_header(self, program: Any) -> tuple[int, ...]:
        """Returns the fields of a program's `FrameHeader`, and grows the arena to fit the program."""
        threads = self._threads = get_num_threads() if program.is_parallel else 1
        stage_count, (scratch, stride) = len(program.stages), program.padded_bytes
        counters = scratch + threads * stride
        size = counters + stage_count * (threads + 1) * LINE * 8
        if size > len(self._memory):
            self._memory = self._memory[:0].copy()  # Released first, so that the two never add up.
            self._memory, self._address = new_block(size)
        arena = self._address
        stages, frame = program.stage_table, program.frame_address
        return stages, stage_count, threads, arena + counters, arena + scratch, stride, 0, arena, frame

    def run(self, frame: int) -> None:
        if self._threads > 1 and (self._control[ASLEEP] or len(self._wakeups) < self._threads - 1):
            self._wake()
        self._drive(self._result_address, self._result_address, self._control_address, frame, 0)

    def _wake(self) -> None:
        self._control[ASLEEP] = 0
        for wakeup in self._wakeups[: self._threads - 1]:
            if wakeup.locked():
                wakeup.release()
        for number in range(len(self._wakeups) + 1, self._threads):
            self._wakeups.append(threading.Lock())
            arguments = number, self._wakeups[-1], self._control
            threading.Thread(target=self._serve, args=arguments, name=f"dlcore-{number}", daemon=True).start()

    def _serve(self, number: int, wakeup: threading.Lock, control: Any) -> None:
        result = (ctypes.c_int64 * 2)()
        while True:
            wakeup.acquire()
            self._drive(result, result, control, 0, number)
