"""Commands that become a coordinator, a worker or a front end."""

import enum
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from fnmesh.cli.common import Memory, Plugins, parse_size
from fnmesh.cli.options import DEFAULT_ADDRESS, TLS_PANEL, TlsFiles, with_group
from fnmesh_graph import devices
from fnmesh_protos import machine
from fnmesh_protos.errors import invalid
from fnmesh_protos.settings import (
    LEASE_SECONDS,
    FrontEndSettings,
    ServerSettings,
    ServingSettings,
    WorkerSettings,
    checked_state,
    is_database,
    task_jobs,
)
from fnmesh_protos.transport import leaders, link

app = typer.Typer()

_DEVICES, _FILES, _MONITORING, _RAY = "Devices", "Files", "Monitoring", "Ray"
_SERVING, _TENSORFLOW = "TensorFlow Serving's API", "TensorFlow's own clients"


class _Format(enum.StrEnum):
    TEXT = enum.auto()
    JSON = enum.auto()


class _Level(enum.StrEnum):
    DEBUG = enum.auto()
    INFO = enum.auto()
    WARNING = enum.auto()
    ERROR = enum.auto()


CpuDevices = Annotated[
    int,
    typer.Option(
        min=1, metavar="N", help="CPU devices on each worker; they share its cores.", rich_help_panel=_DEVICES
    ),
]
AllowTf32 = Annotated[
    bool,
    typer.Option(
        "--allow-tf32/--no-tf32",
        help="Let GPUs multiply float32 faster and less precisely, as TensorFlow does.",
        rich_help_panel=_DEVICES,
    ),
]
Deterministic = Annotated[
    bool,
    typer.Option(
        "--deterministic",
        help="Make equal calls give equal bits on GPUs too, which is slower.",
        rich_help_panel=_DEVICES,
    ),
]
CompileCache = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="Where workers keep compiled code; '' for nowhere.", rich_help_panel=_DEVICES
    ),
]
MutualTls = Annotated[
    bool, typer.Option("--mutual-tls", help="Require a certificate of every peer.", rich_help_panel=TLS_PANEL)
]
LogFormat = Annotated[_Format, typer.Option(help="The form of the log's lines.", rich_help_panel=_MONITORING)]
LogLevel = Annotated[_Level, typer.Option(help="The least that is logged.", rich_help_panel=_MONITORING)]


Join = Annotated[str, typer.Option(metavar="HOST:PORT", help="The coordinator, or several with commas.")]
AllowAnonymous = Annotated[
    bool, typer.Option("--allow-anonymous", help="Listen beyond loopback with no token.")
]
ServingAddress = Annotated[
    str,
    typer.Option(
        metavar="HOST:PORT", help="Serve its gRPC API here, past the coordinator.", rich_help_panel=_SERVING
    ),
]
RestAddress = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="Serve its REST API here.", rich_help_panel=_SERVING)
]


def _parse_cache_size(text: str) -> int:
    return 0 if text == "0" else parse_size(text)


def _parse_gpus(text: str) -> tuple[str, ...]:
    gpus = tuple(gpu.strip() for gpu in text.split(",")) if text else ()
    if len(set(gpus)) < len(gpus) or not all(map(machine.is_gpu_name, gpus)):
        raise invalid(f"--gpus {text!r} is not a list of GPUs; name each once, by index or UUID, as in 0,1")
    return machine.choose_gpus(gpus)


def _check_ray(address: str, workers: int) -> None:
    if not workers:
        raise invalid("--ray has no workers to start; give --workers, or leave --ray out")
    # Ray has other forms, which would start a new cluster, or leave the coordinator outside it.
    if not re.fullmatch(r"auto|[^/]+:\d+", address):
        raise invalid(
            f"--ray takes the head's HOST:PORT or 'auto', not {address!r}; serve on one of Ray's nodes"
        )


@app.command()
@with_group
def serve(
    workers: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many workers to start; others can join.")
    ] = 2,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where clients connect; port 0 takes a free one.")
    ] = DEFAULT_ADDRESS,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|URL",
            help="Keep functions, variables and models across crashes: in a folder, or in a postgresql:// "
            "database, which standby coordinators can share.",
        ),
    ] = None,
    lease: Annotated[
        float | None,
        typer.Option(
            min=1,
            max=3600,
            metavar="SECONDS",
            help=f"How long a standby waits if this coordinator falls silent; {LEASE_SECONDS:g} by default.",
        ),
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
    gpus: Annotated[
        int, typer.Option(min=0, metavar="N", help="GPUs for each worker.", rich_help_panel=_DEVICES)
    ] = 0,
    cpu_devices: CpuDevices = 1,
    allow_tf32: AllowTf32 = True,
    deterministic: Deterministic = False,
    compile_cache: CompileCache = None,
    ray: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="Start the workers on this Ray cluster.", rich_help_panel=_RAY),
    ] = "",
    cpus: Annotated[
        float | None,
        typer.Option(
            min=0.01,
            metavar="N",
            help="CPUs that Ray reserves for each worker; 1 by default.",
            rich_help_panel=_RAY,
        ),
    ] = None,
    http: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Serve metrics, probes and a status page here.",
            rich_help_panel=_MONITORING,
        ),
    ] = "",
    log_format: LogFormat = _Format.TEXT,
    log_level: LogLevel = _Level.WARNING,
    link_port: Annotated[
        int,
        typer.Option(
            min=0, max=0xFFFF, metavar="PORT", help="The port for workers' links; 0 takes a free one."
        ),
    ] = 0,
    call_port: Annotated[
        int,
        typer.Option(
            min=0,
            max=0xFFFF,
            metavar="PORT",
            help="The port on which Python clients call faster than by gRPC; 0 takes a free one.",
        ),
    ] = 0,
    serving: ServingAddress = "",
    rest: RestAddress = "",
    front_ends: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="Processes for those two; by default, one to every two workers.",
            rich_help_panel=_SERVING,
        ),
    ] = 0,
    model_config: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="Its model config, which is read again every second.",
            rich_help_panel=_SERVING,
        ),
    ] = "",
    batching: Annotated[
        str,
        typer.Option(
            metavar="FILE", help="Its batching parameters, for every model.", rich_help_panel=_SERVING
        ),
    ] = "",
    tensorflow: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Be their cluster, with a port for each task from this one upward.",
            rich_help_panel=_TENSORFLOW,
        ),
    ] = "",
    tensorflow_jobs: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="The workers' jobs, such as worker=2,ps=1; by default, all are in the job 'worker'.",
            rich_help_panel=_TENSORFLOW,
        ),
    ] = "",
    tokens: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Tokens with roles, and quotas; `fnmesh token` makes it."),
    ] = None,
    allow_anonymous: AllowAnonymous = False,
    mutual_tls: MutualTls = False,
    *,
    files: TlsFiles,
) -> None:
    """Run a coordinator and its workers, until SIGTERM or Ctrl-C."""
    for address in (listen, *filter(None, (http, serving, rest, tensorflow))):
        link.split_address(address)
    if tensorflow:
        task_jobs(tensorflow_jobs, workers)
    elif tensorflow_jobs:
        raise invalid("--tensorflow-jobs names the tasks of --tensorflow; add that, or leave it out")
    if ray:
        _check_ray(ray, workers)
    elif cpus is not None:
        raise invalid("--cpus reserves CPUs through Ray; add --ray, or leave it out")
    if lease is not None and not is_database(state or ""):
        raise invalid("--lease is for coordinators that share a database; add --state postgresql://...")
    settings = ServerSettings(
        workers=workers,
        listen=listen,
        state=None if state is None else checked_state(state or "."),
        lease_seconds=lease or LEASE_SECONDS,
        memory=memory or 0,
        plugins=tuple(plugins or ()),
        allow=tuple(allow or ()),
        cache_bytes=cache_size,
        cache_block_bytes=cache_block,
        cache_seconds=cache_staleness,
        gpus=gpus,
        cpu_devices=cpu_devices,
        allow_tf32=allow_tf32,
        deterministic=deterministic,
        compile_cache=compile_cache,
        ray=ray,
        cpus=cpus or 1,
        http=http,
        tensorflow=tensorflow,
        tensorflow_jobs=tensorflow_jobs,
        log_format=log_format,
        log_level=log_level,
        tokens="" if tokens is None else os.fspath(tokens),
        link_port=link_port,
        call_port=call_port,
        allow_anonymous=allow_anonymous,
        tls=files.tls,
        mutual_tls=mutual_tls,
        serving=ServingSettings(
            grpc=serving,
            rest=rest,
            front_ends=front_ends,
            config_file=model_config,
            config_poll_seconds=1,
            allows_early_labels=True,
            batches=bool(batching),
            batching_file=batching,
        ),
    )
    os.execv(sys.executable, settings.command())


@app.command("front-end")
@with_group
def front_end(
    join: Join,
    serving: ServingAddress = "",
    rest: RestAddress = "",
    log_format: LogFormat = _Format.TEXT,
    log_level: LogLevel = _Level.WARNING,
    allow_anonymous: AllowAnonymous = False,
    mutual_tls: MutualTls = False,
    *,
    files: TlsFiles,
) -> None:
    """Serve a running mesh's models from this machine, straight from their replicas."""
    if not (serving or rest):
        raise invalid("a front end needs an address to listen on; give --serving, --rest or both")
    for address in (*leaders.split(join), *filter(None, (serving, rest))):
        link.split_address(address)
    settings = FrontEndSettings(
        coordinator=join,
        serving=ServingSettings(grpc=serving, rest=rest),
        log_format=log_format,
        log_level=log_level,
        allow_anonymous=allow_anonymous,
        tls=files.tls,
        mutual_tls=mutual_tls,
    )
    os.execv(sys.executable, settings.command())


@app.command()
@with_group
def worker(
    join: Join,
    task: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Its number in the mesh; by default, the first free one."),
    ] = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to listen for other workers.")] = "",
    advertise: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where they reach it, if not there.")
    ] = "",
    memory: Memory = None,
    plugins: Plugins = None,
    gpus: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="Its GPUs, by UUID or by index among those of CUDA_VISIBLE_DEVICES, such as 0,1.",
            rich_help_panel=_DEVICES,
        ),
    ] = "",
    cpu_devices: CpuDevices = 1,
    allow_tf32: AllowTf32 = True,
    deterministic: Deterministic = False,
    compile_cache: CompileCache = None,
    log_format: LogFormat = _Format.TEXT,
    log_level: LogLevel = _Level.WARNING,
    mutual_tls: MutualTls = False,
    *,
    files: TlsFiles,
) -> None:
    """Add a worker to a running mesh. It outlives its coordinator, and attaches to the next one."""
    for address in (*leaders.split(join), *filter(None, (listen, advertise))):
        link.split_address(address)
    settings = WorkerSettings(
        join=join,
        name="" if task is None else devices.worker_name(task),
        listen=listen,
        advertise=advertise,
        memory=memory or 0,
        plugins=tuple(plugins or ()),
        gpus=_parse_gpus(gpus),
        cpu_devices=cpu_devices,
        allow_tf32=allow_tf32,
        deterministic=deterministic,
        compile_cache=compile_cache,
        log_format=log_format,
        log_level=log_level,
        tls=files.tls,
        mutual_tls=mutual_tls,
    )
    os.execv(sys.executable, settings.command())
