"""How much more of the host's memory this process can take."""

from collections.abc import Iterator
from pathlib import Path

# A control group's folder, limit, usage, and the entry for file cache that it would give up: versions 2, 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def host_bytes_free() -> int:
    import psutil  # Slow to import.

    room = [psutil.virtual_memory().available, *container_room()]
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit -v`
        process = psutil.Process()
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            room.append(limit - process.memory_info().vms)
    return max(0, min(room))


def container_room(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """What is left under each limit, of this process's control groups and of those above them."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {name: Path(path.lstrip("/")) for _, name, path in (line.split(":", 2) for line in lines)}
    for controller, limit, usage, cache in _CGROUP_FILES:
        group = groups.get(controller, Path())
        for folder in (root / controller / level for level in (group, *group.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such file, or "max".
                continue
            yield room + int(counts.get(cache, 0))
