"""The cores and the memory that this process may use: the machine's, or its cgroup's if that has less."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

# The coordinator sets this for workers that are to share its machine's cores.
THREADS_VARIABLE = "FNMESH_THREADS"
_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory() -> int:
    sizes = [physical_memory()]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            sizes += _numbers(folder / name)
    return min(sizes)


@functools.cache
def cores() -> int:
    """Returns how many threads can run at once. More would only use up a quota sooner, and then stall."""
    counts = [len(os.sched_getaffinity(0)), *map(int, os.environ.get(THREADS_VARIABLE, "").split())]
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]:
            case [quota, period] if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of the process's cgroup and of all above it, in both versions of the layout.

    A container may see only its own cgroup, as the top folder.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            top, own = _MOUNT / controller if controllers else _MOUNT, Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return [*map(int, file.read_text().split())]
    return []
