"""What a coordinator, a worker or a front end is started with: a module's name, and these as JSON."""

import dataclasses
import importlib.util
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_protos.transport.tls import TLS

# Secrets travel in the environment, since every user of a machine can read its command lines.
SECRET_VARIABLE = "FNMESH_LINK_SECRET"
# The first line of a coordinator's or a front end's output starts with one of these.
READY_PREFIX = "listening on "
STANDBY_PREFIX = "standing by on "  # the line for READY_PREFIX follows when it leads
FAILURE_PREFIX = "failed with "
# How long a standby waits for a silent leader, unless the leader was given another length.
LEASE_SECONDS = 5.0


def is_database(place: str) -> bool:
    return place.startswith(("postgresql://", "postgres://"))


def checked_state(place: str) -> str:
    """Returns the place, unless it is a URL of another kind, which would become a folder of that name."""
    if not is_database(place) and (scheme := re.match(r"[a-zA-Z][\w+.-]*://|postgres(ql)?:/", place)):
        raise invalid(f"state cannot be kept at {scheme[0]}...; give a folder, or a postgresql:// URL")
    return place


def module_command(module: str, *args: str) -> list[str]:
    """Returns the command line that runs one of the servers' modules."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise failed_precondition(
            "this needs fnmesh's servers, and only fnmesh-client is installed; uninstall that and install "
            "the whole of fnmesh in its place, or connect to a mesh that runs elsewhere"
        )
    # -P, so that a file in the working directory cannot stand in for a library.
    return [sys.executable, "-P", "-m", module, *args]


def task_jobs(jobs: str, workers: int) -> list[str]:
    """Returns the job of each worker's task, given text such as `worker=2,ps=1`, or none for the default."""
    pairs = [re.fullmatch(r"\s*([A-Za-z]\w*)=([1-9]\d{0,3})\s*", part, re.ASCII) for part in jobs.split(",")]
    counts = {pair[1]: int(pair[2]) for pair in pairs if pair and pair[1] != "localhost"}
    if jobs and len(counts) < len(pairs):
        raise invalid(
            f"{jobs!r} is not a list of jobs; name each once with its number of tasks, as in worker=2,ps=1, "
            "and name none localhost, which is the client's"
        )
    if not jobs and not workers:
        raise invalid("there are no workers to be TensorFlow's tasks; give --workers or --tensorflow-jobs")
    return [job for job, count in (counts or {"worker": workers}).items() for _ in range(count)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    module: ClassVar[str]

    memory: int = 0  # bytes for each worker, or 0 for no limit
    plugins: tuple[str, ...] = ()
    tls: TLS | None = None
    mutual_tls: bool = False
    allow_anonymous: bool = False  # lets a server listen beyond loopback with no token
    cpu_devices: int = 1  # for each worker; more than one are virtual
    allow_tf32: bool = True  # lets GPUs multiply float32 with a 10-bit mantissa
    deterministic: bool = False  # keeps GPUs from autotuning, and from adding in an order that varies
    compile_cache: str | None = None  # a folder; empty for none, and None for the user's cache folder
    log_format: str = "text"  # or "json"
    log_level: str = "warning"
    parent: int = 0  # if set, the process ends when this one does

    def command(self) -> list[str]:
        return module_command(self.module, json.dumps(dataclasses.asdict(self), default=os.fspath))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in json.loads(text).items()
        }
        fields["tls"] = fields["tls"] and TLS(**fields["tls"])
        if "serving" in fields:
            fields["serving"] = ServingSettings(**fields["serving"])
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class ServingSettings:
    """What TensorFlow Serving's flags ask for."""

    # Where the front ends listen. There are none if all three are empty.
    grpc: str = ""
    rest: str = ""
    socket_path: str = ""
    front_ends: int = 0  # 0 for one to every two workers
    is_model_server: bool = False  # then its API is open to whoever can reach it, as TensorFlow Serving's is
    notes: Sequence[str] = ()  # about the flags, for the log
    rest_seconds: float = 30
    allows_cors: bool = False
    grpc_options: str = ""  # NAME=VALUE, with commas
    ssl_file: str = ""
    monitoring_file: str = ""
    checks_methods: bool = False

    # The models to watch: those of `config_file`, or else the one in `base_path`.
    model_name: str = "default"
    base_path: str = ""
    config_file: str = ""
    config_poll_seconds: float = 0
    poll_seconds: float = 1  # 0 to look only once
    tags: str = ""  # with commas; if empty, any graph that is tagged "serve"
    replicas: int = 0  # 0 for one on every worker
    allows_early_labels: bool = False  # whether a new label may name a version that is not yet available
    warm_up_rounds: int = 1
    load_retries: int = 5
    load_retry_seconds: float = 60

    batches: bool = False
    batching_file: str = ""
    batches_per_model: bool = False  # whether a model's own `batching_params.pbtxt` is read

    @property
    def has_front_ends(self) -> bool:
        return bool(self.grpc or self.rest or self.socket_path)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    module = "fnmesh_server"

    listen: str = ""  # HOST:PORT; if empty, a socket in a folder that only this user can enter
    workers: int = 2
    gpus: int = 0  # for each worker
    ray: str = ""  # the address of a Ray cluster to run the workers on
    cpus: float = 1  # that Ray reserves for each worker
    http: str = ""  # HOST:PORT of the metrics, the probes and the status page
    state: str | None = None  # a folder, or a database's URL
    lease_seconds: float = LEASE_SECONDS
    has_led: bool = False  # whether this process has been a leader, and has started again as a standby
    tokens: str = ""  # the file of tokens and quotas
    link_port: int = 0  # for workers
    call_port: int = 0  # for fnmesh's own clients
    allow: tuple[str, ...] = ()  # the prefixes below which models and checkpoints may lie
    # The block cache for remote files. Those left out keep their defaults.
    cache_block_bytes: int | None = None
    cache_bytes: int | None = None
    cache_seconds: float | None = None
    threads: int = 0  # for each of its own workers; 0 for one to each core
    serving: ServingSettings = ServingSettings()
    tensorflow: str = ""  # HOST:PORT of the first task for TensorFlow's own clients; port 0 takes free ones
    tensorflow_jobs: str = ""  # see `task_jobs`

    @property
    def is_private(self) -> bool:
        """Whether only the process that started it can reach it."""
        return not self.listen and not self.serving.has_front_ends

    def shared(self) -> dict[str, Any]:
        """Returns what the coordinator passes on to the workers and the front ends that it starts."""
        common = (field.name for field in dataclasses.fields(Settings))
        return {name: getattr(self, name) for name in common if name != "parent"}


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    module = "fnmesh_worker"

    coordinator: str = ""  # the address of its internal link; or else
    join: str = ""  # the address of its gRPC service, or with commas, those of several coordinators
    name: str = ""
    listen: str = ""  # for other workers; if empty, a free port on the interface that reaches the coordinator
    advertise: str = ""  # where they reach it, if not there
    gpus: tuple[str, ...] = ()  # those that it owns, as CUDA_VISIBLE_DEVICES names them


@dataclass(frozen=True, kw_only=True)
class FrontEndSettings(Settings):
    module = "fnmesh_server.front_end"

    coordinator: str  # the address of its gRPC service, or with commas, those of several
    serving: ServingSettings
    shares_ports: bool = False  # whether other front ends listen at the same addresses
