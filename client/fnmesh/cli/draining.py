"""The command that retires a worker."""

from typing import Annotated

import typer

from fnmesh.cli.common import errors, output
from fnmesh.cli.options import WholeMesh, with_group
from fnmesh.reports.tables import plain
from fnmesh_graph.pictures.labels import counted, short_size

app = typer.Typer()


@app.command()
@with_group
def drain(
    worker: Annotated[str, typer.Argument(help="Its name, or its task's number: /job:worker/task:1, or 1.")],
    *,
    served: WholeMesh,
) -> None:
    """Move a worker's variables to the others, and retire it. Calls go on meanwhile."""
    with served.connect() as mesh, errors.status("Draining"):
        drained = mesh.drain(f"/task:{worker}" if worker.isdecimal() else worker)
    output.print(
        plain(
            f"{drained.worker} has retired, and {drained.heir} stands in for it; "
            f"moved {counted(drained.variables, 'variable')} ({short_size(drained.bytes)})"
        ),
        soft_wrap=True,
    )
