"""The life of a worker's process: it joins a coordinator, and if it was started by itself, each next one."""

import asyncio
import dataclasses
import logging
import os
import sys
import threading
from importlib.metadata import version
from typing import Any, NoReturn

import grpc
import uvloop

from fnmesh_graph import limits, plugins
from fnmesh_protos import logs
from fnmesh_protos.errors import Error, failed_precondition, unavailable
from fnmesh_protos.settings import SECRET_VARIABLE, WorkerSettings
from fnmesh_protos.transport import link, link_versions
from fnmesh_protos.transport.link import Security
from fnmesh_protos.tuning import end_with, tune_process
from fnmesh_protos.v1.link_pb2 import Join, Kernel, Message
from fnmesh_worker import devices, disk_cache, joining, kernels
from fnmesh_worker.joining import Invitation
from fnmesh_worker.kernels.registry import KERNELS, fixed_attrs, shape_rule
from fnmesh_worker.plans.retained import Retained
from fnmesh_worker.worker import Worker

log = logging.getLogger(__name__)

_RELEASE = version("fnmesh")  # now, since a later one may be installed while it runs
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
        uvloop.run(_Process(settings, device_names).run())
    except (Error, OSError) as error:
        log.error("%s", error)
    os._exit(1)


class _Process:
    """Threads may be deep in compiled code, so the process is ended, never unwound."""

    def __init__(self, settings: WorkerSettings, device_names: list[str]) -> None:
        self._settings = settings
        self._device_names = device_names
        self._name = settings.name
        self._retained = Retained(settings.memory, outlives_coordinator=bool(settings.join))
        # The latest coordinator's. They go on serving front ends until the next coordinator is found.
        self._latest: tuple[Worker, asyncio.Server] | None = None

    async def run(self) -> NoReturn:
        settings = self._settings
        if not settings.join:
            await self._serve(Invitation(settings.coordinator, bytes.fromhex(os.environ[SECRET_VARIABLE])))
            os._exit(0)
        successor = None
        while True:
            try:
                successor = await self._serve(successor or await joining.find_leader(settings))
                log.warning("lost the coordinator; joining again")
            except Error as error:
                if error.code is not grpc.StatusCode.UNAVAILABLE:
                    log.error("%s", error)
                    os._exit(1)
                log.warning("%s", error)
                successor = None
                await asyncio.sleep(_REJOIN_SECONDS)

    async def _serve(self, invitation: Invitation) -> Invitation | None:
        """Works for a coordinator until its link closes, or its successor is found, which is returned."""
        worker, uplink = await self._attach(invitation)
        beating, successor = asyncio.create_task(worker.send_heartbeats(uplink)), None
        if invitation.epoch:
            finding = asyncio.create_task(
                joining.find_successor(self._settings, invitation.epoch, lambda: worker.lease_renewed_at)
            )
            ends: list[asyncio.Future[Any]] = [worker.ended, finding]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not finding.cancel():
                successor = finding.result()
                uplink.send(Message(later_epoch=successor.epoch))
        refusal = None if successor else await worker.ended
        if worker.is_retired:
            os._exit(0)
        beating.cancel()
        uplink.finish()  # nothing more is read from it
        worker.detach()
        self._name = worker.name or self._name
        if refusal is not None:
            raise refusal
        return successor

    async def _attach(self, invitation: Invitation) -> tuple[Worker, link.Link]:
        settings, coordinator = self._settings, invitation.address
        contexts = settings.tls.link_contexts(mutual=settings.mutual_tls) if settings.tls else (None, None)
        security = Security(invitation.secret, *contexts)
        worker = Worker(security, coordinator.rpartition(":")[0].strip("[]"), self._retained)
        try:
            uplink = await link.dial(coordinator, worker, security, worker.has_room)
        except OSError as error:
            raise unavailable(
                f"cannot reach the coordinator's link at {coordinator}: {str(error) or 'no answer'}; "
                "open that port (--link-port) to this machine"
            ) from None
        if self._latest is not None:
            for part in self._latest:
                part.close()
        if uplink.closed:
            raise unavailable(f"the coordinator's link at {coordinator} closed at once")
        host = uplink.local_host if settings.join or not settings.listen else ""
        listen = settings.listen or link.join_address(host, 0)
        try:
            server, address = await link.listen(listen, worker.peers, security, worker.has_room)
            if not address.startswith("unix:"):
                await worker.tensor_port.listen(link.split_address(address)[0], security.server_tls)
        except OSError as error:
            raise failed_precondition(
                f"cannot listen for other workers at {listen}: {error}; choose another --listen"
            ) from None
        self._latest = worker, server
        address = link.dialable(address, host) if settings.join else address
        uplink.send(
            Message(join=self._introduction(settings.advertise or address, worker.tensor_port.number))
        )
        return worker, uplink

    def _introduction(self, address: str, tensor_port: int) -> Join:
        return Join(
            version=_RELEASE,
            link=link_versions.OWN,
            name=self._name,
            pid=os.getpid(),
            address=address,
            tensor_port=tensor_port,
            devices=self._device_names,
            memory_limit=self._settings.memory,
            plugins=self._settings.plugins,
            kernels=[
                Kernel(op=op, writes=kernel.writes, fixed_attrs=fixed_attrs(op), **shape_rule(op)._asdict())
                for op, kernel in KERNELS.items()
            ],
        )
