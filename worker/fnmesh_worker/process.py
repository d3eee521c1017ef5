"""The life of a worker's process: it joins a coordinator, and starts afresh if it loses it."""

import asyncio
import dataclasses
import logging
import os
import sys
import threading
import time
from importlib.metadata import version
from typing import NoReturn

import grpc
import uvloop

from fnmesh_graph import limits, plugins
from fnmesh_protos import logs
from fnmesh_protos.errors import Error, failed_precondition, unavailable
from fnmesh_protos.settings import SECRET_VARIABLE, WorkerSettings
from fnmesh_protos.transport import link, rpc
from fnmesh_protos.transport.link import Security
from fnmesh_protos.tuning import end_with, tune_process
from fnmesh_protos.v1 import mesh_pb2
from fnmesh_protos.v1.link_pb2 import Join, Kernel, Message
from fnmesh_worker import devices, disk_cache, kernels
from fnmesh_worker.kernels.registry import KERNELS, fixed_attrs, shape_rule
from fnmesh_worker.worker import Worker

log = logging.getLogger(__name__)

_REJOIN_SECONDS = 1
# A recursive function takes Python frames and C stack at each level.
_FRAMES_PER_CALL = 40
_STACK_BYTES = 64 << 20


def main(settings: WorkerSettings) -> NoReturn:
    logs.configure(settings, "worker")
    end_with(settings.parent)
    sys.setrecursionlimit(_FRAMES_PER_CALL * limits.MAX_RECURSION)
    kernels.load_all()
    threading.stack_size(_STACK_BYTES)
    tune_process()
    try:
        device_names = devices.claim(settings)
        disk_cache.enable(settings.compile_cache)
        settings = dataclasses.replace(settings, plugins=tuple(plugins.load(settings.plugins)))
        plugins.start_worker()
        address, secret = (
            _ask_to_join(settings)
            if settings.join
            else (settings.coordinator, bytes.fromhex(os.environ[SECRET_VARIABLE]))
        )
        uvloop.run(_serve(settings, device_names, address, secret))
    except (Error, OSError) as error:
        log.error("%s", error)
    os._exit(1)


def _ask_to_join(settings: WorkerSettings) -> tuple[str, bytes]:
    """Waits for the coordinator, and gets the address and the secret of its internal link."""
    method = mesh_pb2.DESCRIPTOR.services_by_name["Mesh"].methods_by_name["Join"]
    metadata = rpc.credentials(os.environ.get(rpc.TOKEN_VARIABLE))
    said = ""
    with rpc.open_channel(settings.join, settings.tls) as channel:
        while True:
            try:
                answer = rpc.bind_method(channel, method)(
                    mesh_pb2.JoinRequest(), timeout=10, metadata=metadata
                )
                return link.join_address(
                    link.split_address(settings.join)[0], answer.link_port
                ), answer.secret
            except grpc.RpcError as error:
                if refusal := rpc.reported_error(error):
                    raise refusal from None
                if error.details() != said:
                    said = error.details() or ""
                    log.warning("waiting for the coordinator at %s: %s", settings.join, said)
            time.sleep(_REJOIN_SECONDS)


async def _serve(
    settings: WorkerSettings, device_names: list[str], coordinator: str, secret: bytes
) -> NoReturn:
    contexts = settings.tls.link_contexts(mutual=settings.mutual_tls) if settings.tls else (None, None)
    security = Security(secret, *contexts)
    worker = Worker(security, coordinator.rpartition(":")[0].strip("[]"), settings.memory)
    try:
        uplink = await link.dial(coordinator, worker, security, worker.has_room)
    except OSError as error:
        problem = (
            f"cannot reach the coordinator's link at {coordinator}: {str(error) or 'no answer'}; "
            "open that port (--link-port) to this machine"
        )
        if not settings.join:
            raise unavailable(problem) from None
        log.warning("%s", problem)
        await asyncio.sleep(_REJOIN_SECONDS)
        os.execv(sys.executable, settings.command())
    listen = settings.listen or link.join_address(uplink.local_host, 0)
    try:
        _, address = await link.listen(listen, worker.peers, security, worker.has_room)
    except OSError as error:
        raise failed_precondition(
            f"cannot listen for other workers at {listen}: {error}; choose another --listen"
        ) from None
    join = Join(
        version=version("fnmesh"),
        name=settings.name,
        pid=os.getpid(),
        address=settings.advertise
        or (link.dialable(address, uplink.local_host) if settings.join else address),
        devices=device_names,
        memory_limit=settings.memory,
        plugins=settings.plugins,
        kernels=[
            Kernel(op=op, writes=kernel.writes, fixed_attrs=fixed_attrs(op), **shape_rule(op)._asdict())
            for op, kernel in KERNELS.items()
        ],
    )
    uplink.send(Message(join=join))
    beating = asyncio.create_task(worker.send_heartbeats(uplink))
    refusal = await worker.ended
    beating.cancel()
    # Threads may be deep in compiled code, so the process is replaced or ended, not unwound.
    if worker.is_retired:
        os._exit(0)
    if refusal is not None:
        log.error("%s", refusal)
    if settings.join and (refusal is None or refusal.code is grpc.StatusCode.UNAVAILABLE):
        log.warning("lost the coordinator; joining again")
        os.execv(sys.executable, dataclasses.replace(settings, name=worker.name or settings.name).command())
    os._exit(int(refusal is not None))
