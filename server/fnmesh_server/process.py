"""The coordinator's process: it puts the parts together, starts workers, serves, and shuts down in order."""

import asyncio
import contextlib
import functools
import ipaddress
import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, TextIO

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fnmesh_graph import plugins
from fnmesh_protos import buffers, logs
from fnmesh_protos.errors import Error, failed_precondition, invalid
from fnmesh_protos.settings import FAILURE_PREFIX, READY_PREFIX, ServerSettings
from fnmesh_protos.transport import link, rpc
from fnmesh_protos.transport.link import Security
from fnmesh_protos.tuning import tune_process
from fnmesh_protos.v1 import mesh_pb2
from fnmesh_server import limits
from fnmesh_server.api import prediction
from fnmesh_server.api.admission import Admission
from fnmesh_server.api.handlers import HealthChecks, TokenCheck, service_handler
from fnmesh_server.api.leases import Leases
from fnmesh_server.api.local_socket import LocalSocketServer
from fnmesh_server.api.service import MeshService
from fnmesh_server.api.session import Session
from fnmesh_server.cluster.links import WorkerLinks
from fnmesh_server.cluster.supervisor import Supervisor, launchers
from fnmesh_server.coordinator import Coordinator, clock
from fnmesh_server.journal.recovery import recover
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.monitoring.call_stats import CallStats
from fnmesh_server.monitoring.monitor import MONITOR, Monitor
from fnmesh_server.monitoring.profiling import Profiler
from fnmesh_server.planning.cache import PlanCache
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.transactions.core import Core
from fnmesh_storage.files import Access, BlockCache
from fnmesh_storage.journal import Journal

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# A socket's path has about 100 bytes.
_MAX_FOLDER_LENGTH = 60
# By default, gRPC cancels requests at random once a thousand wait to be taken.
_BACKLOG = [
    ("grpc.server.max_pending_requests", limits.MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", limits.MAX_CALLS),
]


def main(settings: ServerSettings) -> NoReturn:
    logs.configure(settings, "coordinator")
    tune_process()
    # Whoever started the process reads its first line, so what a plugin prints goes to the log.
    announcements, sys.stdout = sys.stdout, sys.stderr
    status = 0
    try:
        uvloop.run(_run(settings, announcements))
    except Error as error:
        status = 1
        if settings.parent:
            print(f"{FAILURE_PREFIX}{error.code.name} {error}", file=announcements, flush=True)
        else:
            log.error("%s", error)
    sys.stdout.flush()
    os._exit(status)  # a planner's thread may be deep in a large graph


async def _run(settings: ServerSettings, announcements: TextIO) -> None:
    token = os.environ.get(rpc.TOKEN_VARIABLE, "") if settings.listen else ""
    _check_exposure(settings, token)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with contextlib.AsyncExitStack() as stack:
        folder = "" if settings.listen else stack.enter_context(_private_folder())
        loaded = plugins.load(settings.plugins)
        stack.callback(plugins.stop_coordinator)
        plugins.start_coordinator()
        catalog, membership = Catalog(), Membership(version("fnmesh"), loaded)
        journal = _open_journal(Path(settings.state), catalog) if settings.state else None
        if journal is not None:
            stack.push_async_callback(journal.close)
        plans, profiler, stats = PlanCache(membership), Profiler(), CallStats()
        core = Core(catalog, membership, plans, is_durable=journal is not None, clock=clock)
        links, supervisor = WorkerLinks(core, journal, profiler.on_spans), Supervisor(membership)
        # Nobody watches a private mesh, so its calls do not pay for being counted.
        coordinator = Coordinator(
            core, links, supervisor, journal, [profiler, stats] if settings.listen else [profiler]
        )
        admission = Admission(coordinator, catalog, stats.on_refusal if settings.listen else lambda *_: None)
        monitor = Monitor(catalog, membership, journal, stats, admission.closing, lambda: admission.calls)
        page_line = ""
        if settings.http:
            from fnmesh_server.monitoring import web

            url = await stack.enter_async_context(web.serving(settings, token, monitor, plans))
            page_line = f"status page at {url}\n"
        link_address, secret = await _listen_for_workers(settings, folder, links)
        joining = (
            None
            if folder
            else mesh_pb2.JoinResponse(link_port=link.split_address(link_address)[1], secret=secret)
        )
        own_workers = await stack.enter_async_context(launchers(settings, link_address, secret))
        stack.push_async_callback(supervisor.stop)
        stack.callback(links.stop)
        leases = Leases(coordinator, catalog)
        open_session = functools.partial(Session, coordinator, admission, leases)
        local_socket = LocalSocketServer(open_session, admission.closing)
        checks = HealthChecks(admission.closing)
        server = grpc.aio.server(
            interceptors=[TokenCheck(token)] if token else [], options=[*rpc.SERVER_OPTIONS, *_BACKLOG]
        )
        mesh = MeshService(
            coordinator,
            catalog,
            membership,
            admission,
            open_session,
            profiler,
            _access(settings),
            local_socket.endpoint,
            joining,
        )
        _add_services(
            server, mesh, prediction.PredictionService(coordinator, catalog, admission), monitor, checks
        )
        address = _bind(server, settings, folder)

        async def start() -> None:
            await supervisor.start(own_workers)
            local_socket.endpoint.port = 0 if folder else link.split_address(address)[1]
            await local_socket.listen()
            await server.start()
            for name in (
                "",
                *(service.full_name for service in mesh_pb2.DESCRIPTOR.services_by_name.values()),
            ):
                await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
            monitor.has_started = True
            # In one write, since a reader may close the pipe after the first line.
            announcements.write(f"{READY_PREFIX}{address}\n{page_line}")
            announcements.flush()

        starting = asyncio.create_task(start())
        starting.add_done_callback(
            lambda _: stopping.set() if starting.cancelled() or starting.exception() else None
        )
        ticks = [coordinator.tick, leases.tick, local_socket.tick, _memory_trimmer(admission)]
        keeping_time = asyncio.create_task(keep_time(ticks, settings.parent, stopping))
        await stopping.wait()
        if not starting.cancel():
            starting.result()
            await checks.enter_graceful_shutdown()
            admission.closing.set()
            # A private mesh has lost its only client, so there is nothing to wait for.
            patience = 0 if settings.parent else limits.SHUTDOWN_SECONDS
            finishing = asyncio.wait([asyncio.create_task(local_socket.finish())], timeout=patience)
            await asyncio.gather(server.stop(patience), finishing)
        keeping_time.cancel()


def _check_exposure(settings: ServerSettings, token: str) -> None:
    tls = settings.tls
    if (tls is not None and tls.cert is None) or (settings.mutual_tls and (tls is None or tls.ca is None)):
        raise invalid("TLS needs --tls-cert and --tls-key, and mutual TLS also --tls-ca")
    if token or settings.mutual_tls or settings.allow_anonymous:
        return
    for address, risk in ((settings.listen, "use the mesh"), (settings.http, "see what the mesh holds")):
        if address and not _is_loopback(address):
            raise failed_precondition(
                f"anyone who can reach {address} could {risk}; "
                f"set {rpc.TOKEN_VARIABLE}, or pass --allow-anonymous"
            )


def _is_loopback(address: str) -> bool:
    try:
        found = socket.getaddrinfo(*link.split_address(address))
    except OSError as error:
        raise invalid(f"cannot listen on {address}: {error.strerror}") from None
    return all(ipaddress.ip_address(info[4][0]).is_loopback for info in found)


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    parent = tempfile.gettempdir()
    fits = len(os.fsencode(parent)) <= _MAX_FOLDER_LENGTH and re.fullmatch(r"[\w./-]+", parent, re.ASCII)
    return tempfile.TemporaryDirectory(
        prefix="fnmesh-", dir=parent if fits else "/tmp", ignore_cleanup_errors=True
    )


def _open_journal(folder: Path, catalog: Catalog) -> JournalWriter:
    journal = Journal(folder)
    recover(journal, catalog)
    return JournalWriter(journal)


async def _listen_for_workers(settings: ServerSettings, folder: str, links: WorkerLinks) -> tuple[str, bytes]:
    """Listens for workers, and returns the address and the secret that they need."""
    contexts = settings.tls.link_contexts(mutual=settings.mutual_tls) if settings.tls else (None, None)
    security = Security(secrets.token_bytes(32), *contexts)
    wanted = (
        f"unix:{folder}/link"
        if folder
        else link.join_address(link.split_address(settings.listen)[0], settings.link_port)
    )
    try:
        address = await links.listen(wanted, security)
    except OSError as error:
        raise failed_precondition(
            f"cannot listen on {wanted}: {error.strerror}; choose another address"
        ) from None
    return address, security.secret


def _access(settings: ServerSettings) -> Access:
    """Returns the files that the coordinator may use.

    Only its own user can reach a private mesh, so that one may use any path that the user can.
    """
    given: dict[str, Any] = {
        "block_size": settings.cache_block_bytes,
        "max_bytes": settings.cache_bytes,
        "max_staleness": settings.cache_seconds,
    }
    cache = BlockCache(**{name: value for name, value in given.items() if value is not None})
    return Access(settings.allow if settings.listen else ("/", *settings.allow), cache=cache)


def _add_services(
    server: grpc.aio.Server,
    mesh: MeshService,
    predictions: prediction.PredictionService,
    monitor: Monitor,
    checks: HealthChecks,
) -> None:
    descriptor = mesh_pb2.DESCRIPTOR.services_by_name["Mesh"]
    serving = service_handler(prediction.DESCRIPTOR, predictions)
    server.add_generic_rpc_handlers(
        [
            service_handler(descriptor, mesh),
            serving,
            prediction.UnderOriginalName(serving),
            service_handler(MONITOR, monitor),
        ]
    )
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    ours = (service.full_name for service in (descriptor, prediction.DESCRIPTOR, MONITOR))
    reflection.enable_server_reflection([*ours, health.SERVICE_NAME, reflection.SERVICE_NAME], server)


def _bind(server: grpc.aio.Server, settings: ServerSettings, folder: str) -> str:
    address = settings.listen or f"unix:{folder}/mesh"
    try:
        if settings.tls is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(
                address, settings.tls.server_credentials(mutual=settings.mutual_tls)
            )
    except RuntimeError:
        raise failed_precondition(
            f"cannot listen on {address}: it may be in use; choose another with --listen"
        ) from None
    return address if folder else link.join_address(link.split_address(address)[0], port)


def _memory_trimmer(admission: Admission) -> Callable[[], None]:
    """Returns a tick that gives freed memory back to the system after a second without calls."""
    admitted = trimmed = 0

    def tick() -> None:
        nonlocal admitted, trimmed
        if admitted == admission.admitted != trimmed and not admission.calls:
            trimmed = admitted
            buffers.release_freed_memory()
        admitted = admission.admitted

    return tick


async def keep_time(ticks: Sequence[Callable[[], None]], parent: int, stopping: asyncio.Event) -> None:
    """Calls each of `ticks` once a second, and sets `stopping` if the process `parent` ends."""
    while True:
        for _ in range(round(1 / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            if parent and os.getppid() != parent:
                stopping.set()
        for tick in ticks:
            try:
                tick()
            except Exception:  # or dead workers would go unnoticed from then on
                log.exception("a periodic check failed")
