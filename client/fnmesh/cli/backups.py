"""The command that copies a running mesh to a state folder."""

import contextlib
import io
import os
import shlex
import subprocess
from pathlib import Path
from typing import Annotated, cast

import typer
from google.protobuf import proto

import fnmesh
from fnmesh.cli.common import errors, output
from fnmesh.cli.options import WholeMesh, with_group
from fnmesh.reports.tables import plain
from fnmesh_graph import devices
from fnmesh_graph.pictures.labels import counted, short_size
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.settings import module_command
from fnmesh_protos.v1.mesh_pb2 import BackupFrame, BackupRequest

app = typer.Typer()


@app.command()
@with_group
def backup(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder on this machine.", file_okay=False)],
    *,
    served: WholeMesh,
) -> None:
    """Copy a running mesh to a folder, from which `fnmesh serve --state` starts. Calls go on meanwhile."""
    if folder.exists() and any(folder.iterdir()):
        raise failed_precondition(f"{folder} is not empty; name a new folder, so that no backup is lost")
    with served.connect() as mesh, errors.status("Copying"):
        summary = _copy(mesh, folder.resolve())
    for name in summary.lost:
        errors.print(plain(f"warning: {name} was lost with a worker, and is not in the backup"))
    for name in summary.delayed:
        errors.print(plain(f"warning: writes in {name!r} waited, as its workers had no room for a snapshot"))
    counts = {"function": summary.functions, "model": summary.models, "variable": summary.variables}
    held = ", ".join(counted(count, noun) for noun, count in counts.items())
    workers = 1 + max((devices.parse(name).task or 0 for name in summary.workers), default=0)
    start = f"fnmesh serve --workers {workers} --state {shlex.quote(os.fspath(folder))}"
    output.print(
        plain(f"Copied {held} ({short_size(summary.bytes)}). To start from it:\n{start}"), soft_wrap=True
    )


def _copy(mesh: fnmesh.Mesh, folder: Path) -> BackupFrame.Summary:
    """Passes the frames to a process that writes the folder, since a client holds no code for journals."""
    command = module_command("fnmesh_storage.journal.backups", os.fspath(folder))
    # In a session of its own, so that after Ctrl-C it sees its input end, and removes its draft.
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    pipe = cast(io.BytesIO, writer.stdin)  # any buffered stream will do
    stream, last = mesh.transport.open("Backup", BackupRequest(), "files"), BackupFrame()
    try:
        with contextlib.suppress(BrokenPipeError), pipe:  # the writer has said what went wrong
            while (frame := mesh.transport.next_message(stream)) is not None:
                proto.serialize_length_prefixed(last := frame, pipe)
    finally:
        stream.cancel()
        status = writer.wait()
    if status:
        raise typer.Exit(1)
    return last.summary
