"""Commands that become a coordinator or a worker."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fnmesh.cli.common import (
    DEFAULT_ADDRESS,
    Memory,
    MutualTls,
    Plugins,
    TlsCa,
    TlsCert,
    TlsKey,
    parse_size,
    tls_of,
)
from fnmesh_graph import devices
from fnmesh_protos import link
from fnmesh_protos.settings import ServerSettings, WorkerSettings

app = typer.Typer()

_FILES = "Files"


def _parse_cache_size(text: str) -> int:
    return 0 if text == "0" else parse_size(text)


@app.command()
def serve(
    workers: Annotated[int, typer.Option(min=0, help="How many workers to start on this machine.")] = 2,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep functions, variables and models here, across crashes."),
    ] = None,
    memory: Memory = None,
    plugins: Plugins = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PREFIX",
            help="A folder or URL for models and checkpoints. Repeatable.",
            rich_help_panel=_FILES,
        ),
    ] = None,
    cache_size: Annotated[
        int | None,
        typer.Option(
            parser=_parse_cache_size,
            metavar="SIZE",
            help="Memory for blocks of remote files; 0 for none.",
            rich_help_panel=_FILES,
        ),
    ] = None,
    cache_block: Annotated[
        int | None,
        typer.Option(parser=parse_size, metavar="SIZE", help="The size of a block.", rich_help_panel=_FILES),
    ] = None,
    cache_staleness: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="How long a block is kept; 0 for no limit.", rich_help_panel=_FILES
        ),
    ] = None,
    link_port: Annotated[
        int, typer.Option(min=0, max=0xFFFF, help="The port for workers' links; 0 takes a free one.")
    ] = 0,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback with no token.")
    ] = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    mutual_tls: MutualTls = False,
) -> None:
    """Run a coordinator and its workers, until SIGTERM or Ctrl-C."""
    link.split_address(listen)
    settings = ServerSettings(
        workers=workers,
        listen=listen,
        state=None if state is None else os.fspath(state),
        memory=memory or 0,
        plugins=tuple(plugins or ()),
        allow=tuple(allow or ()),
        cache_bytes=cache_size,
        cache_block_bytes=cache_block,
        cache_seconds=cache_staleness,
        link_port=link_port,
        allow_anonymous=allow_anonymous,
        tls=tls_of(tls_ca, tls_cert, tls_key),
        mutual_tls=mutual_tls,
    )
    os.execv(sys.executable, settings.command())


@app.command()
def worker(
    join: Annotated[str, typer.Option(metavar="HOST:PORT", help="The coordinator.")],
    task: Annotated[
        int | None, typer.Option(min=0, help="Its number in the mesh; by default, the first free one.")
    ] = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to listen for other workers.")] = "",
    advertise: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where they reach it, if not there.")
    ] = "",
    memory: Memory = None,
    plugins: Plugins = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    mutual_tls: MutualTls = False,
) -> None:
    """Add a worker to a running mesh. It joins again whenever it loses the coordinator."""
    for address in filter(None, (join, listen, advertise)):
        link.split_address(address)
    settings = WorkerSettings(
        join=join,
        name="" if task is None else devices.worker_name(task),
        listen=listen,
        advertise=advertise,
        memory=memory or 0,
        plugins=tuple(plugins or ()),
        tls=tls_of(tls_ca, tls_cert, tls_key),
        mutual_tls=mutual_tls,
    )
    os.execv(sys.executable, settings.command())
