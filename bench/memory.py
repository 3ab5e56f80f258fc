"""The memory of this process, in megabytes."""

import re
import sys
from pathlib import Path

import psutil


def resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def peak_megabytes() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    if sys.platform == "linux":  # Its `ru_maxrss` would start from the parent's peak.
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(kibibytes) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
