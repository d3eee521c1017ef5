"""The life of a front end's process: it waits for its routes, serves, and lets its requests finish."""

import asyncio
import contextlib
import logging
import os
import signal
import ssl
import sys
from collections.abc import Iterator
from typing import NoReturn

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fnmesh_protos import buffers, logs
from fnmesh_protos.errors import Error, exhausted, failed_precondition
from fnmesh_protos.settings import READY_PREFIX, FrontEndSettings
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.link import Security
from fnmesh_protos.tuning import end_with, tune_process
from fnmesh_protos.v1.front_end_pb2 import Routes
from fnmesh_server import limits, listening
from fnmesh_server.api import prediction
from fnmesh_server.api.handlers import HealthChecks, TokenCheck
from fnmesh_server.auth import audit
from fnmesh_server.auth.guard import Guard
from fnmesh_server.auth.quotas import Quotas
from fnmesh_server.front_end.coordinators import Coordinators
from fnmesh_server.front_end.relay import Relay
from fnmesh_server.front_end.rest import RestApi
from fnmesh_server.front_end.uplink import Uplink
from fnmesh_server.serving import config
from fnmesh_server.serving.direct import DirectLinks
from fnmesh_server.serving.inference import Inference
from fnmesh_server.tasks import first_of

log = logging.getLogger(__name__)


def main(settings: FrontEndSettings) -> NoReturn:
    logs.configure(settings, "front end")
    end_with(settings.parent)
    tune_process()
    try:
        uvloop.run(_FrontEnd(settings).run())
    except Error as error:
        log.error("%s", error)
        os._exit(1)
    os._exit(0)


class _Admission:
    """Bounds the requests in progress, and their bytes, as the coordinator bounds its calls."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._calls = self._bytes = self._admitted = 0

    @contextlib.contextmanager
    def holding(self, namespace: str, size: int) -> Iterator[None]:
        is_too_large = self._bytes + size > limits.MAX_CALL_BYTES and size > limits.SMALL_CALL_BYTES
        if is_too_large or self._calls >= limits.MAX_CALLS:
            raise exhausted(
                f"{self._calls:,} requests with {self._bytes:,} bytes are already in progress; try again"
            )
        self._quotas.enter(namespace, size)
        self._calls, self._bytes, self._admitted = self._calls + 1, self._bytes + size, self._admitted + 1
        try:
            yield
        finally:
            self._calls, self._bytes = self._calls - 1, self._bytes - size
            self._quotas.leave(namespace, size)

    async def trim_memory(self) -> None:
        """Gives freed memory back to the system after each second without requests that follows some."""
        admitted = trimmed = 0
        while True:
            await asyncio.sleep(1)
            if admitted == self._admitted != trimmed and not self._calls:
                trimmed = admitted
                buffers.release_freed_memory()
            admitted = self._admitted


class _FrontEnd:
    def __init__(self, settings: FrontEndSettings) -> None:
        self._settings = settings
        self._serving = settings.serving
        self._token = os.environ.get(rpc.TOKEN_VARIABLE, "")
        self._guard = Guard(self._token)
        self._admission = _Admission(self._guard.quotas)
        self._max_files = listening.allow_many_connections()
        self._has_started, self._is_ready, self._stopping = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._checks = HealthChecks(self._stopping)

    async def run(self) -> None:
        settings = self._settings
        listening.check_tls(settings)
        for address in () if self._serving.is_model_server else (self._serving.grpc, self._serving.rest):
            listening.check_exposure(address, "call the models", settings, self._token)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        coordinators = Coordinators(settings)
        contexts = settings.tls.link_contexts(mutual=settings.mutual_tls) if settings.tls else (None, None)
        uplink = Uplink(coordinators, self._token, DirectLinks(Security(b"", *contexts)), self._on_routes)
        following = asyncio.create_task(uplink.follow())
        following.add_done_callback(lambda _: self._stopping.set())
        await first_of(self._has_started.wait(), self._stopping.wait())
        if not self._stopping.is_set():
            await self._serve(uplink, coordinators, contexts[0])
        if following.done():
            following.result()

    def _on_routes(self, routes: Routes) -> None:
        self._guard.apply(routes.policy if routes.HasField("policy") else None)
        if routes.has_started:
            self._has_started.set()
        if routes.is_ready:
            self._is_ready.set()

    async def _serve(
        self, uplink: Uplink, coordinators: Coordinators, context: ssl.SSLContext | None
    ) -> None:
        serving, inference = self._serving, Inference(uplink, uplink, self._serving.checks_methods)
        server = self._grpc_server(
            prediction.ServingApi(inference, self._admission.holding, uplink.reload), coordinators
        )
        places = self._bind(server)
        rest = RestApi(
            inference,
            self._admission.holding,
            serving,
            self._guard,
            config.read_metrics_path(serving),
            uplink.metrics,
            max_unproven=self._max_files // 2,
        )
        if serving.rest:
            try:
                places.append(await rest.listen(context, self._settings.shares_ports))
            except OSError as error:
                raise failed_precondition(
                    f"cannot listen on {serving.rest}: {error.strerror}; choose another port"
                ) from None
        await self._set_health()
        await server.start()
        sys.stdout.write(f"{READY_PREFIX}{' and '.join(places)}\n")
        sys.stdout.flush()
        await first_of(self._stopping.wait(), self._admission.trim_memory(), self._become_ready())
        await self._checks.enter_graceful_shutdown()
        patience = limits.SHUTDOWN_SECONDS
        await asyncio.gather(server.stop(patience), *([rest.stop(patience)] if serving.rest else []))
        audit.flush()

    def _grpc_server(self, api: prediction.ServingApi, coordinators: Coordinators) -> grpc.aio.Server:
        options = {
            **listening.GRPC_OPTIONS,
            "grpc.so_reuseport": int(self._settings.shares_ports),
            **config.grpc_options(self._serving),
        }
        interceptors = [TokenCheck(self._guard)] if self._guard.needs_token else []
        server = grpc.aio.server(interceptors=interceptors, options=list(options.items()))
        server.add_generic_rpc_handlers(api.handlers())
        # Whoever may use the mesh can run any function on it, which TensorFlow Serving's port does not allow.
        if listening.is_protected(self._serving.grpc, self._settings, self._token):
            server.add_generic_rpc_handlers([Relay(coordinators)])
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)
        ours = (service.full_name for service in prediction.SERVICES)
        reflection.enable_server_reflection([*ours, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        return server

    def _bind(self, server: grpc.aio.Server) -> list[str]:
        serving, tls = self._serving, self._settings.tls
        own = tls.server_credentials(mutual=self._settings.mutual_tls) if tls else None
        credentials = config.read_credentials(serving) or own
        wanted = {
            serving.grpc: "--port",
            serving.socket_path and f"unix:{serving.socket_path}": "--grpc_socket_path",
        }
        return [
            listening.bind(server, address, credentials, flag) for address, flag in wanted.items() if address
        ]

    async def _become_ready(self) -> None:
        await self._is_ready.wait()
        await self._set_health()
        await self._stopping.wait()

    async def _set_health(self) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", *prediction.service_names()):
            await self._checks.set(name, status.SERVING if self._is_ready.is_set() else status.NOT_SERVING)
