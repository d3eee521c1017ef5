"""The command that says how a running mesh is doing."""

from collections.abc import Iterator
from typing import Any

import typer
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import RenderableType

from fnmesh.cli.common import AsJson, output, print_json
from fnmesh.cli.options import WholeMesh, with_group
from fnmesh.reports.tables import plain, table
from fnmesh_graph.pictures.labels import counted, short_device, short_duration, short_size
from fnmesh_protos.v1 import status_pb2
from fnmesh_protos.v1.status_pb2 import Status

app = typer.Typer()

_ERRORS_SHOWN = 5


@app.command()
@with_group
def status(as_json: AsJson = False, *, served: WholeMesh) -> None:
    """Show a mesh's workers, memory, calls and recent errors."""
    with served.connect() as mesh:
        found = mesh.transport.request("GetStatus", status_pb2.GetStatusRequest())
    if as_json:
        print_json(_as_json(found))
    else:
        for part in _report(found):
            output.print(part)


def _report(found: Status) -> Iterator[RenderableType]:
    state = f"a journal of {short_size(found.journal_bytes)}" if found.durable else "no state folder"
    readiness = "ready" if found.ready else "not ready"
    readiness += f", leading in epoch {found.epoch}" if found.epoch else ""
    yield plain(
        f"fnmesh {found.version}: {readiness}, up for {short_duration(found.uptime_seconds)}, {state}"
    )
    counts = {"function": found.functions, "model": found.models, "variable": found.variables}
    held = ", ".join(counted(count, noun) for noun, count in counts.items())
    yield plain(f"Holds {held}" + (f"; {found.lost:,} lost with a worker" if found.lost else ""))
    ended = "".join(f", {found.calls[code]:,} {code}" for code in sorted(found.calls, key=_ok_first))
    yield plain(f"Calls: {found.calls_in_progress:,} in progress{ended}\n")
    workers = [
        (
            short_device(worker.name),
            worker.state,
            " ".join(device.rpartition("device:")[2] for device in worker.devices),
            " of ".join(map(short_size, [worker.memory_used, *filter(None, [worker.memory_limit])])),
            short_size(worker.resident_bytes),
            worker.restarts,
            worker.pid,
        )
        for worker in found.workers
    ]
    yield table("Workers", ["worker", "state", "devices", "memory", "resident", "restarts", "pid"], workers)
    if errors := [
        (f"{call.ended.ToDatetime():%H:%M:%S}", call.code, call.name, call.message)
        for call in found.recent_errors[:_ERRORS_SHOWN]
    ]:
        yield table("Recent errors", ["UTC", "code", "called", "error"], errors)


def _ok_first(code: str) -> tuple[bool, str]:
    return code != "OK", code


def _as_json(value: Any) -> Any:
    """Converts a message to plain values.

    Protobuf's own JSON would quote the counts, since they have 64 bits.
    """
    if isinstance(value, Timestamp):
        return value.ToJsonString()
    if isinstance(value, Message):
        return {field.name: _as_json(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | int | float):
        return value
    return dict(sorted(value.items())) if hasattr(value, "items") else list(map(_as_json, value))
