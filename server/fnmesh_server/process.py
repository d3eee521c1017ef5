"""The coordinator's process: it puts the parts together, starts workers, serves, and shuts down in order."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import signal
import socket
import sys
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fnmesh_graph import plugins, signatures
from fnmesh_protos import buffers, logs
from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.settings import (
    FAILURE_PREFIX,
    READY_PREFIX,
    STANDBY_PREFIX,
    ServerSettings,
    ServingSettings,
    is_database,
)
from fnmesh_protos.transport import link, rpc
from fnmesh_protos.transport.link import Security
from fnmesh_protos.tuning import tune_process
from fnmesh_protos.v1 import mesh_pb2
from fnmesh_server import limits, listening
from fnmesh_server.api import prediction
from fnmesh_server.api.admission import Admission
from fnmesh_server.api.front_ends import FRONT_ENDS, FrontEndService
from fnmesh_server.api.handlers import HealthChecks, TokenCheck, service_handler
from fnmesh_server.api.models import Models
from fnmesh_server.api.service import MeshService
from fnmesh_server.api.sessions.answers import KeptAnswers
from fnmesh_server.api.sessions.call_socket import CallSocketServer
from fnmesh_server.api.sessions.leases import Leases
from fnmesh_server.api.sessions.session import Session
from fnmesh_server.api.sessions.stager import Stager
from fnmesh_server.auth import audit
from fnmesh_server.auth.guard import FileGuard, Guard
from fnmesh_server.cluster import front_ends
from fnmesh_server.cluster.gate import Gate
from fnmesh_server.cluster.leadership import Election, Leadership
from fnmesh_server.cluster.links import WorkerLinks
from fnmesh_server.cluster.roster import Roster
from fnmesh_server.cluster.supervisor import Supervisor, launchers
from fnmesh_server.coordinator import Coordinator, Observer, clock
from fnmesh_server.eager import service as eager
from fnmesh_server.eager.contexts import Contexts
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.monitoring.auditing import CallAuditor
from fnmesh_server.monitoring.call_stats import CallStats, NoStats
from fnmesh_server.monitoring.monitor import MONITOR, Monitor
from fnmesh_server.monitoring.profiling import Profiler
from fnmesh_server.planning.cache import PlanCache
from fnmesh_server.serving import config
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.tasks import first_of
from fnmesh_server.transactions.core import Core
from fnmesh_server.transactions.quotas import MemoryQuotas
from fnmesh_storage.files import Access, BlockCache
from fnmesh_storage.journal import SupersededError, UnreachableError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MESH = mesh_pb2.DESCRIPTOR.services_by_name["Mesh"]


def main(settings: ServerSettings) -> NoReturn:
    logs.configure(settings, "coordinator")
    signatures.parse_common()
    tune_process()
    # Whoever started the process reads its first line, so what a plugin prints goes to the log.
    announcements, sys.stdout = sys.stdout, sys.stderr
    status = 0
    try:
        if standby := uvloop.run(_run(settings, announcements)):
            # All that it holds is stale, so the process is replaced.
            os.execv(sys.executable, standby.command())
    except Error as error:
        status = 1
        if settings.parent:
            print(f"{FAILURE_PREFIX}{error.code.name} {error}", file=announcements, flush=True)
        else:
            log.error("%s", error)
    sys.stdout.flush()
    os._exit(status)  # a planner's thread may be deep in a large graph


async def _run(settings: ServerSettings, announcements: TextIO) -> ServerSettings | None:
    """Serves until it is stopped, or else superseded. Then it returns the settings with which to stand by."""
    token = "" if settings.is_private else os.environ.get(rpc.TOKEN_VARIABLE, "")
    guard = FileGuard(token, Path(settings.tokens)) if settings.tokens else Guard(token)
    for note in settings.serving.notes:
        log.warning("%s", note)
    _check_addresses(settings, guard.own_token)
    config.check_front_end(settings.serving)
    first_models, batching = config.read_models(settings.serving), config.read_batching(settings.serving)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with contextlib.AsyncExitStack() as stack:
        needs_folder = not settings.listen or settings.serving.has_front_ends
        folder = stack.enter_context(listening.private_folder()) if needs_folder else ""
        own_front_ends = await stack.enter_async_context(
            front_ends.running(settings, f"unix:{folder}/mesh", guard.own_token)
        )
        stack.callback(audit.flush)
        loaded = plugins.load(settings.plugins)
        stack.callback(plugins.stop_coordinator)
        plugins.start_coordinator()
        catalog, membership = Catalog(), Membership(loaded)
        leadership = (Election if is_database(settings.state or "") else Leadership)(settings)
        stack.push_async_callback(leadership.resign)
        journal = JournalWriter(leadership.step_down) if settings.state else None
        if journal is not None:
            stack.push_async_callback(journal.close)
        roster = Roster(catalog, membership, journal)
        gate = Gate(leadership, roster, clock)
        plans, profiler, stats = PlanCache(membership), Profiler(), CallStats(catalog)
        quotas = MemoryQuotas(catalog, guard.quotas.memory) if settings.tokens else None
        core = Core(catalog, membership, plans, is_durable=journal is not None, clock=clock, quotas=quotas)
        links = WorkerLinks(core, journal, catalog.stamps, leadership, roster, profiler.on_spans)
        supervisor = Supervisor(membership)
        # Nobody watches a private mesh, so its calls do not pay for being counted.
        counter: CallStats | NoStats = NoStats() if settings.is_private else stats
        observers: list[Observer] = [profiler] if settings.is_private else [profiler, stats]
        observers += [CallAuditor()] if settings.tokens else []
        answers = KeptAnswers(catalog.outcomes, journal)
        observers += [] if journal is None else [answers.records]
        coordinator = Coordinator(core, links, supervisor, journal, roster, gate, observers)
        access = _access(settings)
        models = Models(
            coordinator, catalog, membership, access, links, profiler, counter, settings.serving, batching
        )
        guard.on_change = models.routes.announce
        admission = Admission(
            coordinator, catalog, models.calls, counter.on_refusal, guard.quotas if settings.tokens else None
        )
        monitor = Monitor(
            catalog,
            membership,
            journal,
            stats,
            admission.closing,
            lambda: admission.calls,
            models.routes,
            leadership,
        )
        page_url = ""
        if settings.http:
            from fnmesh_server.monitoring import web

            page_url = await stack.enter_async_context(web.serving(settings, guard, monitor, plans))
        link_address, security = await _listen_for_workers(settings, folder, links)
        secret = security.secret
        joining = (
            mesh_pb2.JoinResponse(link_port=link.split_address(link_address)[1], secret=secret)
            if settings.listen
            else None
        )
        own_workers = await stack.enter_async_context(launchers(settings, link_address, secret))
        stack.push_async_callback(supervisor.stop)
        stack.callback(links.stop)
        stack.push_async_callback(own_front_ends.stop)
        contexts = Contexts(coordinator, catalog, membership)
        tasks = await stack.enter_async_context(eager.serving(settings, contexts))
        leases = Leases(coordinator, catalog)
        stager = Stager(coordinator, catalog, membership, links, models.calls)
        open_session = functools.partial(Session, coordinator, admission, leases, answers, stager)
        call_socket = CallSocketServer(open_session, stager, security, admission.closing)
        checks = HealthChecks(admission.closing)
        token_check = TokenCheck(guard, lambda: leadership.is_standing_by)
        server = grpc.aio.server(
            interceptors=[*[token_check] * guard.needs_token, *[gate] * (journal is not None)],
            options=list(listening.GRPC_OPTIONS.items()),
        )
        mesh = MeshService(
            coordinator,
            catalog,
            membership,
            admission,
            open_session,
            profiler,
            access,
            call_socket,
            joining,
            models,
            tasks,
        )
        for_front_ends = FrontEndService(
            catalog, admission, models, counter, functools.partial(_scrape, monitor), secret, guard
        )
        serving = prediction.ServingApi(models.inference, admission.holding, models.reload)
        _add_services(server, mesh, serving, for_front_ends, monitor, checks)
        address = _bind(server, settings, folder)

        def announce(lines: str) -> None:
            # In one write, since a reader may close the pipe after the first line.
            with contextlib.suppress(BrokenPipeError):
                announcements.write(lines)
                announcements.flush()

        async def start() -> None:
            if leadership.is_elected:
                await server.start()  # so that clients and probes learn that it stands by
            await leadership.win(_public_name(address), lambda: announce(f"{STANDBY_PREFIX}{address}\n"))
            if journal is not None:
                for change in await journal.open(leadership.open_journal):
                    catalog.apply(change)
                roster.restore()
            await supervisor.start(own_workers)
            await call_socket.listen(address, settings.call_port)
            if joining is not None:
                joining.epoch = leadership.epoch
            gate.has_started = True
            roster.start_waiting()
            if not leadership.is_elected:
                await server.start()
            await models.watcher.start(first_models)
            await own_front_ends.wait_until_listening()
            for name in ("", _MESH.full_name, *prediction.service_names()):
                await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
            monitor.has_started = True
            announce(
                _announcement(settings, address, own_front_ends.serving, page_url) + eager.announcement(tasks)
            )

        await checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        starting = asyncio.create_task(start())
        starting.add_done_callback(functools.partial(_on_started, leadership, stopping))
        ticks = [
            coordinator.tick,
            guard.refresh,
            leases.tick,
            answers.tick,
            contexts.tick,
            call_socket.tick,
            models.tick,
            stats.models.tick,
            _memory_trimmer(admission),
        ]
        background = asyncio.create_task(
            first_of(keep_time(ticks, settings.parent, stopping), gate.publish_status(checks.set))
        )
        await first_of(stopping.wait(), leadership.is_superseded.wait())
        if leadership.is_superseded.is_set() or not starting.done():
            starting.cancel()
            admission.closing.set()
            await server.stop(None)  # its clients send their calls to the next leader
        else:
            starting.result()
            await checks.enter_graceful_shutdown()
            await own_front_ends.stop()  # first, since their requests may need the coordinator
            admission.closing.set()
            # A private mesh has lost its only client, so there is nothing to wait for.
            patience = 0 if settings.parent else limits.SHUTDOWN_SECONDS
            finishing = asyncio.wait([asyncio.create_task(call_socket.finish())], timeout=patience)
            await asyncio.gather(server.stop(patience), finishing)
        background.cancel()
    if stopping.is_set() or settings.parent:
        return None
    return dataclasses.replace(
        settings,
        listen=address,
        http=urllib.parse.urlsplit(page_url).netloc,
        serving=own_front_ends.serving,
        has_led=True,
    )


def _on_started(leadership: Leadership, stopping: asyncio.Event, starting: "asyncio.Task[None]") -> None:
    if starting.cancelled() or (error := starting.exception()) is None:
        return
    if leadership.epoch and isinstance(error, UnreachableError | SupersededError):
        leadership.step_down(f"cannot take over: {error}")
    else:
        stopping.set()


def _public_name(address: str) -> str:
    """Returns how the other users of a database will refer to this coordinator."""
    return link.dialable(address, socket.gethostname())


def _check_addresses(settings: ServerSettings, token: str) -> None:
    listening.check_tls(settings)
    eager.check_address(settings)
    listening.check_exposure(settings.listen, "use the mesh", settings, token)
    listening.check_exposure(settings.http, "see what the mesh holds", settings, token)
    for address in () if settings.serving.is_model_server else (settings.serving.grpc, settings.serving.rest):
        listening.check_exposure(address, "call the models", settings, token)


def _announcement(settings: ServerSettings, address: str, serving: ServingSettings, page_url: str) -> str:
    """Returns the lines that say where the mesh can be reached. Programs read the first."""
    rest_url = serving.rest and f"{'https' if settings.tls else 'http'}://{serving.rest}/v1/models"
    socket_address = serving.socket_path and f"unix:{serving.socket_path}"
    first = serving.grpc or socket_address if serving.is_model_server else address
    others = {
        "status page at": page_url,
        "the coordinator is at": address if settings.listen else "",
        "TensorFlow Serving's gRPC API at": serving.grpc,
        "REST API at": rest_url,
    }
    lines = [
        READY_PREFIX + first,
        *(f"{what} {place}" for what, place in others.items() if place not in ("", first)),
    ]
    return "".join(f"{line}\n" for line in lines)


async def _scrape(monitor: Monitor) -> bytes:
    from fnmesh_server.monitoring import metrics  # only now, as its library slows every start

    return await metrics.scrape(monitor)


async def _listen_for_workers(
    settings: ServerSettings, folder: str, links: WorkerLinks
) -> tuple[str, Security]:
    """Listens for workers, and returns the address and the security that they need."""
    contexts = settings.tls.link_contexts(mutual=settings.mutual_tls) if settings.tls else (None, None)
    security = Security(secrets.token_bytes(32), *contexts)
    wanted = (
        link.join_address(link.split_address(settings.listen)[0], settings.link_port)
        if settings.listen
        else f"unix:{folder}/link"
    )
    try:
        address = await links.listen(wanted, security)
    except OSError as error:
        raise failed_precondition(
            f"cannot listen on {wanted}: {error.strerror}; choose another address"
        ) from None
    return address, security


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
    return Access(("/", *settings.allow) if settings.is_private else settings.allow, cache=cache)


def _add_services(
    server: grpc.aio.Server,
    mesh: MeshService,
    serving: prediction.ServingApi,
    for_front_ends: FrontEndService,
    monitor: Monitor,
    checks: HealthChecks,
) -> None:
    own = {_MESH: mesh, MONITOR: monitor, FRONT_ENDS: for_front_ends}
    server.add_generic_rpc_handlers([*(service_handler(*pair) for pair in own.items()), *serving.handlers()])
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    public = (service.full_name for service in (_MESH, *prediction.SERVICES, MONITOR))
    reflection.enable_server_reflection([*public, health.SERVICE_NAME, reflection.SERVICE_NAME], server)


def _bind(server: grpc.aio.Server, settings: ServerSettings, folder: str) -> str:
    """Listens in the private folder, if there is one, and where it is asked to.

    Returns the address for clients.
    """
    address = listening.bind(server, f"unix:{folder}/mesh", None, "TMPDIR") if folder else ""
    credentials = settings.tls.server_credentials(mutual=settings.mutual_tls) if settings.tls else None
    return listening.bind(server, settings.listen, credentials, "--listen") if settings.listen else address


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
