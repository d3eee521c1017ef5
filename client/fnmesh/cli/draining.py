"""The command that retires a worker."""

from typing import Annotated

import typer
from rich.filesize import decimal

import fnmesh
from fnmesh.cli import common
from fnmesh.cli.common import DEFAULT_ADDRESS, errors, output
from fnmesh.tables import plain

app = typer.Typer()


@app.command()
def drain(
    worker: Annotated[str, typer.Argument(help="Its name, or its task's number: /job:worker/task:1, or 1.")],
    address: common.Address = DEFAULT_ADDRESS,
    tls_ca: common.TlsCa = None,
    tls_cert: common.TlsCert = None,
    tls_key: common.TlsKey = None,
) -> None:
    """Move a worker's variables to the others, and retire it. Calls go on meanwhile."""
    with (
        fnmesh.connect(address, tls=common.tls_of(tls_ca, tls_cert, tls_key)) as mesh,
        errors.status("draining"),
    ):
        drained = mesh.drain(f"/task:{worker}" if worker.isdecimal() else worker)
    output.print(
        plain(
            f"{drained.worker} has retired, and {drained.heir} stands in for it; "
            f"{drained.variables} variables ({decimal(drained.bytes)}) were moved"
        ),
        soft_wrap=True,
    )
