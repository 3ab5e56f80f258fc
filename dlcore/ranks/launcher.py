"""Reads what an MPI launcher tells a process through its environment. It loads no MPI."""

import os

# Each launcher's variable for the rank, and the one for the world size: Open MPI; MPICH, Intel MPI, MS-MPI
# and Slurm's PMI-2; Slurm's PMIx.
_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_NTASKS",
}
_SWITCH = "DLCORE_RANKS"


def _rank_variable() -> str | None:
    return next((name for name in _VARIABLES if name in os.environ), None)


def world_size() -> int:
    """Returns how many ranks were launched: 1 with no launcher, and 0 if the launcher does not say."""
    name = _rank_variable()
    if name is None or os.environ.get(_SWITCH) == "off":
        return 1
    return int(os.environ.get(_VARIABLES[name], 0))


def hide_from_children() -> None:
    """Tells child processes, which inherit the launcher's variables, that they are not ranks."""
    os.environ[_SWITCH] = "off"


def is_multiprocessing_child() -> bool:
    """Returns whether `multiprocessing` started this process, even while it still imports the main module."""
    import multiprocessing

    return multiprocessing.current_process().name != "MainProcess"


def ancestor_rank() -> int | None:
    """Returns the id of the process above this one that is the real rank, if there is one.

    That process has not called `hide_from_children` if it has not used dlcore yet. Having NumPy loaded tells
    it from a wrapper, such as a shell script or `conda run`, whose child is the rank.
    """
    import psutil

    name = _rank_variable()
    try:
        for process in psutil.Process().parents():
            if name not in process.environ():  # This is the launcher.
                break
            if any("_multiarray_umath" in mapping.path for mapping in process.memory_maps()):
                return process.pid
    except (psutil.Error, AttributeError):  # A launcher may belong to root, and macOS has no `memory_maps`.
        pass
    return None
