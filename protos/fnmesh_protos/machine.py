"""The cores, memory and GPUs that this process may use: the machine's, unless it has been given less."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from fnmesh_protos.errors import invalid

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


def is_gpu_name(name: str) -> bool:
    """Returns whether a name is an index or a UUID, by which CUDA knows its devices."""
    return name.isdecimal() or name.startswith(("GPU-", "MIG-"))


def assigned_gpus() -> list[str] | None:
    """Returns the GPUs to which CUDA_VISIBLE_DEVICES limits this process, or None if it is not set."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    # CUDA stops at the first name that is no GPU's, and -1 is the usual way to hide them all.
    return list(itertools.takewhile(is_gpu_name, (name.strip() for name in named.split(","))))


def choose_gpus(wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the machine's names for some of the assigned GPUs.

    Indices count within the assigned GPUs, as in any CUDA program. If they cannot, they may be the names
    under which those were assigned.
    """
    if (assigned := assigned_gpus()) is None:
        return wanted
    by_index = {str(index): name for index, name in enumerate(assigned)}
    counted = tuple(by_index.get(name) if name.isdecimal() else name for name in wanted)
    for names in (counted, wanted):
        if len(chosen := tuple(name for name in dict.fromkeys(names) if name in assigned)) == len(wanted):
            return tuple(map(str, chosen))
    raise invalid(
        f"--gpus {','.join(wanted)} asks for more than CUDA_VISIBLE_DEVICES gives this process "
        f"({','.join(assigned) or 'none'}); count those from 0, or change the variable"
    )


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
