"""Data parallelism over the processes (ranks) of an MPI job. Without a launcher there is one rank.

A rank joins its job at its first use of a device or of a function here, and waits there for the other ranks.
"""

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dlcore.context import context
from dlcore.errors import Error
from dlcore.extras import require
from dlcore.ranks import launcher

if TYPE_CHECKING:
    from dlcore.ranks.mpi import Communicator

__all__ = ["alone", "count", "is_first", "on_first", "rank"]

_communicator: "Communicator | None" = None
_must_join = launcher.world_size() != 1
_importing_process = os.getpid()
_lock = threading.Lock()


def join(is_exiting: bool = False) -> None:
    """Joins the MPI job, once, if this process is one of several ranks. It waits for all the others."""
    global _must_join
    if _must_join and os.getpid() == _importing_process:
        with _lock:
            if _must_join and _is_rank(warn=not is_exiting):
                _connect()
            _must_join = False


def _is_rank(warn: bool) -> bool:
    if launcher.world_size() == 1 or launcher.is_multiprocessing_child():
        return False
    ancestor = launcher.ancestor_rank()
    if ancestor is not None and warn:
        warnings.warn(
            f"this process works alone, because process {ancestor}, which started it, is the MPI rank: "
            "call dlcore.ranks.count() there first, or set DLCORE_RANKS=off here",
            stacklevel=2,
        )
    return ancestor is None


def _connect() -> None:
    global _communicator
    try:
        require("mpi4py", "mpi", "a job of several ranks")
        from dlcore.ranks.mpi import Communicator

        _communicator = Communicator(launcher.world_size())
    except (Error, ImportError, RuntimeError) as error:  # Going on would train a copy on each rank.
        raise SystemExit(f"dlcore: {error}") from None
    launcher.hide_from_children()
    if _communicator.rank != 0:
        warnings.filterwarnings("ignore", module=r"dlcore\.", append=True)


def _leave() -> None:
    """Leaves the job at exit. A rank that never joined does so now, or the others would wait for ever."""
    failure = None
    if _must_join and os.getpid() == _importing_process:
        failure = getattr(sys, "last_exc", None)
        if (mpi := sys.modules.get("mpi4py.MPI")) is not None:  # The script uses MPI itself.
            if mpi.Is_finalized():
                return
            if failure is not None and mpi.Is_initialized():  # The others may be in one of its collectives.
                mpi.COMM_WORLD.Abort(1)
        with suppress(SystemExit):
            join(is_exiting=True)
    if _communicator is not None:
        _communicator.leave(failure)


if _must_join:
    atexit.register(_leave)


def job() -> "Communicator | None":
    """Returns the job's communicator, or None where this thread works alone."""
    if _must_join:
        join()
    if _communicator is None or context.is_alone or not _communicator.is_shared():
        return None
    return _communicator


def rank() -> int:
    """Returns this process's rank, from 0."""
    return world.rank if (world := job()) else 0


def count() -> int:
    """Returns the number of ranks, which PyTorch calls the world size."""
    return world.count if (world := job()) else 1


def is_first() -> bool:
    """Returns whether this is rank 0, which prints progress and writes files."""
    return rank() == 0


def local_place() -> tuple[int, int]:
    """Returns the local rank, and the number of ranks on this machine that share its cores."""
    join()
    return (_communicator.local_rank, _communicator.sharing_cores) if _communicator else (0, 1)


@contextmanager
def alone() -> Iterator[None]:
    """Inside this block, this thread trains, evaluates and saves as if there were no other ranks."""
    with context.using(is_alone=True):
        yield


def on_first[T](function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 alone. Every rank must come here, and each gets its result or its error."""
    if (world := job()) is None:
        return function()
    with world.together(), alone():
        return world.on_first(function)


def all_reduce(values: np.ndarray) -> None:
    """Replaces a flat array with its sum over the ranks."""
    if world := job():
        world.all_reduce(values)


def all_gather[T](item: T) -> list[T]:
    """Returns every rank's item, in rank order."""
    return world.all_gather(item) if (world := job()) else [item]


def on_any(condition: bool) -> bool:
    """Returns whether `condition` is true on any rank."""
    if (world := job()) is None:
        return condition
    world.all_reduce(votes := np.array([condition], np.int32))
    return bool(votes[0])


def write_once(path: Path, write: Callable[[], None]) -> None:
    """Calls `write` on rank 0 only. The file is complete on every rank when this returns."""
    world.write_once(path, write) if (world := job()) else write()


def together() -> AbstractContextManager[None]:
    """Returns a context for work that all ranks do at once: an error in one is raised in the others."""
    return world.together() if (world := job()) else nullcontext()
