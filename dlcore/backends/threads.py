"""How many threads the CPU kernels use."""

import math
import os
from pathlib import Path

import numpy as np

from dlcore import ranks
from dlcore.errors import UsageError

# Each names a container's CPU quota and then its period: cgroups version 2, and version 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

_count: int | None = None


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the number of cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
        except (OSError, ValueError):  # No such file, or "max".
            continue
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def get_num_threads() -> int:
    """Returns the "cpu" device's number of threads: by default, this rank's part of the usable cores."""
    global _count
    if _count is None:
        _count = max(1, usable_cores() // ranks.local_place()[1])
    return _count


def set_num_threads(count: int) -> None:
    """Limits the threads of the "cpu" device. Results do not depend on the number."""
    global _count
    if not isinstance(count, int | np.integer) or count < 1:
        raise UsageError(f"expected a number of threads of at least 1, got {count!r}")
    _count = int(count)
