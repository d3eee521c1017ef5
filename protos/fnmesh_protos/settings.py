"""What a coordinator or a worker is started with: a module's name, and these as JSON."""

import dataclasses
import importlib.util
import json
import os
import sys
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.transport.tls import TLS

# Secrets travel in the environment, since every user of a machine can read its command lines.
SECRET_VARIABLE = "FNMESH_LINK_SECRET"
# A coordinator's first line of output starts with one of these.
READY_PREFIX = "listening on "
FAILURE_PREFIX = "failed with "


def module_command(module: str, *args: str) -> list[str]:
    """Returns the command line that runs one of the servers' modules."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise failed_precondition(
            "this needs fnmesh's servers, and only fnmesh-client is installed; uninstall that and install "
            "the whole of fnmesh in its place, or connect to a mesh that runs elsewhere"
        )
    # -P, so that a file in the working directory cannot stand in for a library.
    return [sys.executable, "-P", "-m", module, *args]


@dataclass(frozen=True, kw_only=True)
class _Settings:
    module: ClassVar[str]

    memory: int = 0  # bytes for each worker, or 0 for no limit
    plugins: tuple[str, ...] = ()
    tls: TLS | None = None
    mutual_tls: bool = False
    cpu_devices: int = 1  # for each worker; more than one are virtual
    allow_tf32: bool = False  # lets GPUs multiply float32 with a 10-bit mantissa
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
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(_Settings):
    module = "fnmesh_server"

    listen: str = ""  # HOST:PORT; if empty, a socket in a folder that only this user can enter
    workers: int = 2
    gpus: int = 0  # for each worker
    ray: str = ""  # the address of a Ray cluster to run the workers on
    cpus: float = 1  # that Ray reserves for each worker
    http: str = ""  # HOST:PORT of the metrics, the probes and the status page
    state: str | None = None
    link_port: int = 0  # for workers
    allow_anonymous: bool = False
    allow: tuple[str, ...] = ()  # the prefixes below which models and checkpoints may lie
    # The block cache for remote files. Those left out keep their defaults.
    cache_block_bytes: int | None = None
    cache_bytes: int | None = None
    cache_seconds: float | None = None

    def shared(self) -> dict[str, Any]:
        """Returns what the coordinator passes on to the workers that it starts."""
        common = (field.name for field in dataclasses.fields(_Settings))
        return {name: getattr(self, name) for name in common if name != "parent"}


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(_Settings):
    module = "fnmesh_worker"

    coordinator: str = ""  # the address of its internal link; or else
    join: str = ""  # the address of its gRPC service
    name: str = ""
    listen: str = ""  # for other workers; if empty, a free port on the interface that reaches the coordinator
    advertise: str = ""  # where they reach it, if not there
    gpus: tuple[str, ...] = ()  # those that it owns, as CUDA_VISIBLE_DEVICES names them
