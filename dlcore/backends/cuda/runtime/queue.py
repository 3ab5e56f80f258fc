"""Serialises access to a device, and frees cached data when it runs out of memory."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np

from dlcore.backends.base import REENTERED, AllocationError
from dlcore.backends.cuda.runtime.arena import Arena
from dlcore.backends.cuda.runtime.device import Array, Device
from dlcore.backends.rows import Table
from dlcore.errors import DeviceError, UsageError


class Queue:
    """A device with its lock, its arena, and the datasets (`tables`) that are cached on it."""

    def __init__(self, name: str, device: Device) -> None:
        self.name, self.device, self.arena = name, device, Arena(device)
        self.tables: WeakSet[Table] = WeakSet()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._is_running = self._has_lost_graph = False

    def run[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `work` under the lock, and again if memory ran out, so it must allocate before it writes."""
        # Before the lock, which another thread may have held at the fork.
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and CUDA does not survive a fork: "
                'start workers with multiprocessing\'s "spawn" method, or give them the device "cpu"'
            )
        with self._lock:
            if self._is_running:
                raise UsageError(REENTERED)
            try:
                self._is_running = True
                with self.device.current():
                    return self._retry_after_freeing(work, arguments)
            finally:
                self._is_running = False

    def _retry_after_freeing[Result](self, work: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        try:
            return work(*arguments)
        except AllocationError:
            pass  # Leaving this block drops the traceback, and the memory that its frames hold.
        for table in self.tables:
            table.buffer = None
        self.arena.release()
        return work(*arguments)

    def upload(self, array: np.ndarray) -> Array:
        return self.run(self._upload, array)

    def _upload(self, array: np.ndarray) -> Array:
        target = self.device.allocate(array.size, array.dtype.name)
        self.device.write(target, array.reshape(-1))
        return target

    def report_lost_graph(self, error: DeviceError) -> None:
        if not self._has_lost_graph:
            self._has_lost_graph = True
            warnings.warn(
                f"{self.name} goes on without a CUDA graph, more slowly, because {error}", stacklevel=2
            )
