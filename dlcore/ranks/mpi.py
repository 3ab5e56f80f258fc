"""Collectives over MPI that end with an error, not a hang, when another rank fails or leaves.

Every rank numbers its collectives. One that stops sends the others a notice with the number that it reached,
and they listen for notices while they wait.
"""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from dlcore.errors import DeviceError, Error, RankError

_STOPPED, _SAVED = 1, 2  # tags
# How long a rank that failed leaves rank 0 to save and to report, before it ends the job itself.
_GRACE_SECONDS, _GRACE_ON_SIGNAL = 5.0, 60.0
_SPIN_SECONDS = 5.0  # After that a rank sleeps between polls.
_yield = getattr(os, "sched_yield", lambda: time.sleep(0))


class _Notice(NamedTuple):
    """Tells the other ranks that `rank` stopped after collective number `reached`."""

    rank: int
    reached: int
    error: Error | None  # None for the end of the process


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}


class Communicator:
    """The ranks of `COMM_WORLD`. `launched` is the world size that the launcher gave, or 0."""

    def __init__(self, launched: int) -> None:
        # Copies, so that none of this meets the messages of a script that uses MPI itself.
        self._world, self._control = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self.rank, self.count = self._world.rank, self._world.size
        if launched and launched != self.count:
            raise DeviceError(
                f"the launcher started {launched} ranks, but mpi4py sees {self.count}: "
                f"use the mpiexec that comes with {MPI.get_vendor()[0]}"
            )
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = machine.rank
        self.sharing_cores = sum(bool(cores & _cores()) for cores in machine.allgather(_cores()))
        self._process, self._reached = os.getpid(), 0
        self._notices: list[_Notice] = []
        self._sending: list[MPI.Request] = []
        self._abandoned: list[Any] = []  # Collectives cannot be cancelled, so their buffers must stay.
        self._failure: BaseException | None = None
        self._failed_at = -1
        self._previous_excepthook, sys.excepthook = sys.excepthook, self._on_uncaught

    def is_shared(self) -> bool:
        """Returns whether there are other ranks. A forked child has none."""
        return self.count > 1 and os.getpid() == self._process

    # Collectives

    def all_reduce(self, values: np.ndarray) -> None:
        """Replaces a flat array with its sum over the ranks."""
        self._collective(lambda: self._world.Iallreduce(MPI.IN_PLACE, values), values)

    def all_gather(self, item: object) -> list[Any]:
        """Returns every rank's item, in rank order."""
        own, sizes = pickle.dumps(item), np.zeros(self.count, np.int64)
        sizes[self.rank] = len(own)
        self.all_reduce(sizes)
        joined = np.empty(sizes.sum(), np.uint8)
        self._collective(
            lambda: self._world.Iallgatherv([own, MPI.BYTE], [joined, sizes, MPI.BYTE]), own, joined
        )
        return [pickle.loads(part.data) for part in np.split(joined, sizes.cumsum()[:-1])]

    def on_first[T](self, function: Callable[[], T]) -> T:
        result: Any = None
        try:
            result = function() if self.rank == 0 else None
        except Exception as error:
            self.all_gather((None, self._portable(error)))
            raise
        shared, failure = self.all_gather((result, None))[0]
        if failure is not None:
            raise failure
        return result if self.rank == 0 else shared

    def _collective(self, start: Callable[[], MPI.Request], *buffers: object) -> None:
        if self._abandoned:
            raise RankError("the ranks are out of step since an earlier error: start the job again")
        self._reached += 1
        request = start()
        try:
            self._wait(request.Test, self._reached)
        except BaseException:
            self._abandoned.append((request, buffers))
            raise
        self._failure = None

    def _wait(self, is_done: Callable[[], object], needed: int, rank: int | None = None) -> None:
        """Raises if a rank (any, or the one given) stopped short of collective number `needed`."""
        sleep_after = time.monotonic() + _SPIN_SECONDS
        while not is_done():
            for notice in self._received():
                # An error that this rank had too, at the same place, has left them in step.
                is_past = notice.error is not None and notice.reached <= self._failed_at
                if notice.reached < needed and rank in (None, notice.rank) and not is_past and not is_done():
                    raise notice.error or RankError(
                        f"rank {notice.rank} has ended, while rank {self.rank} still needs it: every rank "
                        "must make the same calls of fit, step and evaluate"
                    )
            time.sleep(0.001) if time.monotonic() > sleep_after else _yield()

    def write_once(self, path: Path, write: Callable[[], None]) -> None:
        """Rank 0 writes, and waits for nobody. The others wait, and write only a file of another name."""
        if self.rank == 0:
            with self.together():
                write()
            self._send((self._reached, path), _SAVED)
            return
        reached, written = -1, path
        while reached < self._reached:  # Earlier files are those that rank 0 alone asked for.
            self._wait(lambda: self._control.iprobe(0, _SAVED), self._reached + 1, rank=0)
            reached, written = self._control.recv(source=0, tag=_SAVED)
        if written != path:
            write()

    # Notices

    def _send(self, item: object, tag: int) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending += [
            self._control.isend(item, rank, tag) for rank in range(self.count) if rank != self.rank
        ]

    def _received(self) -> list[_Notice]:
        while (message := self._control.improbe(tag=_STOPPED)) is not None:
            self._notices.append(message.recv())
        return self._notices

    def _listen(self, find: Callable[[list[_Notice]], Any], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not (found := find(self._received())) and time.monotonic() < deadline:
            time.sleep(0.005)
        return found

    def report(self, error: BaseException) -> None:
        """Has the other ranks raise this error, if they wait for this one."""
        if error is self._failure:
            return
        self._failure, self._failed_at = error, self._reached
        self._send(_Notice(self.rank, self._reached, self._portable(error)), _STOPPED)

    def _portable(self, error: BaseException) -> Error:
        """Returns an error that any rank can unpickle: dlcore's own unchanged, and any other as text."""
        if isinstance(error, Error) and type(error).__module__ == Error.__module__:
            return error
        lines = traceback.format_exception(error, limit=-8 if isinstance(error, Exception) else 0)
        return RankError(f"rank {self.rank} stopped: {''.join(lines).strip()}")

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            cause = self._cause_elsewhere() if getattr(error, "is_from_elsewhere", False) else None
            self.report(cause or error)
            if cause is not None:
                raise cause from None
            raise

    def _cause_elsewhere(self) -> Error | None:
        def newest(notices: list[_Notice]) -> Error | None:
            errors = (n.error for n in notices if n.reached > self._failed_at)
            return next((error for error in errors if error and not error.is_from_elsewhere), None)

        return self._listen(newest, _GRACE_SECONDS / 2)

    # Shutdown

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if self.is_shared():
            self.report(error)
            if self.rank != 0:
                time.sleep(_GRACE_SECONDS if isinstance(error, Exception) else _GRACE_ON_SIGNAL)
                print(f"rank {self.rank}:", file=sys.stderr)
        self._previous_excepthook(kind, error, frames)
        if self.is_shared():
            self._abort(130 if isinstance(error, KeyboardInterrupt) else 1)

    def _abort(self, status: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # A launcher drops the output that it has not yet read.
        MPI.COMM_WORLD.Abort(status)

    def leave(self, unreported: BaseException | None = None) -> None:
        """Waits for the other ranks to leave, or aborts the job after a failure.

        `MPI_Finalize` alone would wait for ever for a rank that is stuck on a GPU. `unreported` is an error
        that ended this rank before it joined.
        """
        if not self.is_shared() or MPI.Is_finalized():
            return
        if unreported is not None:
            self.report(unreported)
        self._send(_Notice(self.rank, self._reached, None), _STOPPED)
        timeout = float("inf") if self._failure is None else _GRACE_SECONDS
        if not isinstance(self._failure, Exception | None):
            timeout = _GRACE_ON_SIGNAL
        all_have_left = self._listen(
            lambda notices: sum(n.error is None for n in notices) == self.count - 1, timeout
        )
        if not all_have_left:
            print(f"rank {self.rank} stopped: {self._failure}", file=sys.stderr)
        if self._abandoned or not all_have_left:
            self._abort(1)
        MPI.Request.Waitall(self._sending)
        while (message := self._control.improbe()) is not None:
            message.recv()
