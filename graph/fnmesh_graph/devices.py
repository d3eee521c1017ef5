"""Device names, full and partial."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fnmesh_protos.errors import invalid

_PART = re.compile(
    r"job:(?P<job>[A-Za-z]\w*|\*)|replica:(?P<replica>\d{1,9}|\*)|task:(?P<task>\d{1,9}|\*)"
    r"|device:(?P<kind>[A-Za-z]\w*|\*)(?::(?P<index>\d{1,9}|\*))?"
    r"|(?P<short_kind>cpu|gpu|CPU|GPU):(?P<short_index>\d{1,9}|\*)",
    re.ASCII,
)


class DeviceSpec(NamedTuple):
    """The parts of a device name. None stands for any."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    kind: str | None = None
    number: int | None = None

    def allows(self, device: "DeviceSpec") -> bool:
        return all(mine is None or mine == theirs for mine, theirs in zip(self, device))

    def __str__(self) -> str:
        parts = [
            f"/{key}:{value}" for key, value in zip(("job", "replica", "task"), self) if value is not None
        ]
        if self.kind is not None or self.number is not None:
            parts.append(f"/device:{self.kind or '*'}:{'*' if self.number is None else self.number}")
        return "".join(parts)


@functools.lru_cache(maxsize=4096)
def parse(name: str) -> DeviceSpec:
    root, *parts = name.split("/")
    matches = [_PART.fullmatch(part) for part in parts if part]
    if root or not all(matches):
        raise invalid(f"{name!r} is not a device name; write one like '/job:worker/task:1/device:CPU:0'")
    found = {
        key: value
        for match in matches
        if match
        for key, value in match.groupdict().items()
        if value not in (None, "*")
    }

    def number(text: str | None) -> int | None:
        return None if text is None else int(text)

    kind = found.get("kind") or found.get("short_kind", "").upper() or None
    index = number(found.get("index") or found.get("short_index"))
    if found.get("job") == "localhost":
        # TensorFlow writes this for the process that traced the function, so it names no worker.
        return DeviceSpec(kind=kind, number=index)
    return DeviceSpec(found.get("job"), number(found.get("replica")), number(found.get("task")), kind, index)


def worker_name(task: int) -> str:
    return f"/job:worker/replica:0/task:{task}"


def worker_of(device: str) -> str:
    """Returns the worker in a full device name."""
    return device.rpartition("/")[0]


def merge(outer: str, inner: str) -> str:
    """Returns a request inside another: the inner one wins, part by part."""
    if not outer or not inner:
        return inner or outer
    return str(DeviceSpec(*(a if b is None else b for a, b in zip(parse(outer), parse(inner)))))  # type: ignore[arg-type]


def matching(
    request: str,
    devices: Sequence[str],
    *,
    strict: bool = False,
    replacements: Mapping[int, int] | None = None,
) -> list[str]:
    """Returns the devices that meet a request.

    Unless it is strict, a type or index that is absent is ignored.

    `replacements` maps each task that was drained to the task that took its place.
    """
    spec = parse(request)
    if replacements and spec.task is not None and spec.task in replacements:
        spec, strict = spec._replace(task=replacements[spec.task]), False
    softer = () if strict else (spec._replace(number=None), spec._replace(kind=None, number=None))
    for attempt in (spec, *softer):
        if found := [device for device in devices if attempt.allows(parse(device))]:
            return found
    shown = ", ".join(devices[:8]) + (", ..." if len(devices) > 8 else "")
    raise invalid(f"no device matches {request!r}; the mesh has {shown or 'none'}")
