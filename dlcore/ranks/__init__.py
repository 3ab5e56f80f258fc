"""The processes of a job that `mpiexec` started. Without a launcher there is one, and nothing here waits."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dlcore.context import context
from dlcore.errors import Error
from dlcore.extras import require

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from dlcore.ranks.mpi import Job

__all__ = ["alone", "count", "is_first", "on_first", "rank"]


# Each launcher's name for the rank, and for the number of ranks if it gives one: Open MPI; MPICH, Intel MPI,
# MS-MPI and Slurm's PMI-2; Slurm's PMIx.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_NTASKS",
}
_SWITCH = "DLCORE_RANKS"


_job: "Job | None" = None


def join() -> None:
    """Joins the job, if this process is one of several that a launcher started."""
    global _job
    name = next((name for name in _LAUNCHERS if name in os.environ), None)
    if name is None or os.environ.get(_SWITCH) == "off" or os.environ.get(_LAUNCHERS[name]) == "1":
        return
    try:
        require("mpi4py", "mpi", "a job of several ranks")
        from dlcore.ranks.mpi import Job

        _job = Job(int(os.environ.get(_LAUNCHERS[name], 0)))
    except (Error, ImportError, RuntimeError) as error:  # Going on would train a copy on each rank.
        raise SystemExit(f"dlcore: {error}") from None
    os.environ[_SWITCH] = "off"  # Child processes inherit the launcher's variables, and are no ranks.
    if not is_first():
        warnings.filterwarnings("ignore", module=r"dlcore\.")


def job() -> "Job | None":
    """None where this process acts on its own."""
    return None if _job is None or context.is_alone or not _job.is_shared() else _job


def rank() -> int:
    """This process's number, from 0."""
    return ranks.rank if (ranks := job()) else 0


def count() -> int:
    return ranks.count if (ranks := job()) else 1


def is_first() -> bool:
    """Whether this is the rank that prints and writes."""
    return rank() == 0


def local_place() -> tuple[int, int]:
    """This rank's number among those on its machine, and how many of them share its cores."""
    return (_job.local_rank, _job.sharing_cores) if _job else (0, 1)


@contextmanager
def alone() -> Iterator[None]:
    """Inside this block, this thread trains, evaluates and saves as if there were no other ranks."""
    with context.using(is_alone=True):
        yield


def on_first[T](function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 alone. Every rank must come here, and each gets its result or its error."""
    if (ranks := job()) is None:
        return function()
    with ranks.together(), alone():
        return ranks.on_first(function)


def all_reduce(values: np.ndarray) -> None:
    """Replaces a flat array with its sum over the ranks."""
    if ranks := job():
        ranks.all_reduce(values)


def all_gather[T](item: T) -> list[T]:
    """Every rank's item, in order."""
    return ranks.all_gather(item) if (ranks := job()) else [item]


def on_any(condition: bool) -> bool:
    """Whether it holds on some rank."""
    if (ranks := job()) is None:
        return condition
    ranks.all_reduce(votes := np.array([condition], np.int32))
    return bool(votes[0])


def write_once(path: Path, write: Callable[[], None]) -> None:
    """Rank 0 writes a file that every rank has asked for. It is whole when this returns."""
    ranks.write_once(path, write) if (ranks := job()) else write()


def together() -> "AbstractContextManager[None]":
    """For work that all ranks do at once: an error in one of them is raised in the others."""
    return ranks.together() if (ranks := job()) else nullcontext()
