"""Short words for devices, counts, sizes and times."""

from collections.abc import Sequence


def short_device(device: str) -> str:
    """Shortens a device's name to one such as `task:1 CPU:0`, or `task:1` for a worker."""
    return device.removeprefix("/job:worker/replica:0/").replace("/device:", " ") or "several"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.3g} {unit}" if size < 100 else f"{size:.0f} {unit}"


def total_size(sizes: Sequence[int]) -> str:
    """Formats the sum of sizes of which the negative ones are unknown. It is empty if all are."""
    known = [size for size in sizes if size >= 0]
    return ("≥ " * (len(known) < len(sizes)) + short_size(sum(known))) if known else ""


def short_duration(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3))
    unit, length = next((entry for entry in units if seconds >= entry[1]), units[-1])
    return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
