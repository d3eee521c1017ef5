"""The HTTP port: probes for anyone, and the metrics and the status page for those who may use the mesh."""

import contextlib
import ipaddress
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from grpc import StatusCode
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.settings import ServerSettings
from fnmesh_protos.transport import link, rpc
from fnmesh_server.auth import rules
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.auth.guard import Guard
from fnmesh_server.http import is_our_fault
from fnmesh_server.monitoring.metrics import scrape
from fnmesh_server.monitoring.monitor import Monitor
from fnmesh_server.monitoring.page import Page
from fnmesh_server.planning.cache import PlanCache

_PROBES = ("/healthz", "/readyz")
_MAX_URL_BYTES = 1 << 16  # a picture's holds three names
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(
    settings: ServerSettings, guard: Guard, monitor: Monitor, plans: PlanCache
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives the page's URL."""
    logging.getLogger("aiohttp.server").addFilter(is_our_fault)
    runner = web.AppRunner(
        _application(settings, guard, monitor, plans),
        access_log=None,
        max_line_size=_MAX_URL_BYTES,
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        host, port = link.split_address(settings.http)
        try:
            await web.TCPSite(runner, host, port, ssl_context=_tls(settings)).start()
        except OSError as error:
            raise failed_precondition(
                f"cannot listen on {settings.http}: {error.strerror}; choose another address with --http"
            ) from None
        yield f"{'https' if settings.tls else 'http'}://{link.join_address(host, runner.addresses[0][1])}/"
    finally:
        await runner.cleanup()


def _application(
    settings: ServerSettings, guard: Guard, monitor: Monitor, plans: PlanCache
) -> web.Application:
    @web.middleware
    async def check(request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                _check_access(request, settings, guard)
            return await handler(request)
        except Error as error:
            if error.code is StatusCode.PERMISSION_DENIED:
                raise web.HTTPForbidden(text=f"{error}\n") from None
            raise

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(request: web.Request) -> web.Response:
        if monitor.leadership.is_standing_by:
            raise web.HTTPServiceUnavailable(text="standing by\n")
        if not monitor.is_ready:
            raise web.HTTPServiceUnavailable(text="stopping\n" if monitor.has_started else "starting\n")
        return web.Response(text="ready\n")

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(monitor), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    application = web.Application(middlewares=[check])
    application.on_response_prepare.append(add_headers)
    application.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]
    )
    application.add_routes(Page(monitor, plans).routes())
    return application


def _tls(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.tls is None:
        return None
    context, _ = settings.tls.link_contexts(mutual=False)
    if settings.mutual_tls:
        context.verify_mode = ssl.CERT_OPTIONAL  # a probe has no certificate, so the routes ask for one
    return context


def _check_access(request: web.Request, settings: ServerSettings, guard: Guard) -> None:
    if settings.mutual_tls and not request.get_extra_info("peercert"):
        raise web.HTTPForbidden(text="this mesh needs a client certificate from its authority\n")
    if guard.needs_token:
        try:
            caller = guard.identify(request.headers.get("Authorization", ""), request.path)
        except Error:
            raise web.HTTPUnauthorized(
                text=f"send this mesh's {rpc.TOKEN_VARIABLE} as a bearer token, or as any user's password\n",
                headers={"WWW-Authenticate": 'Basic realm="fnmesh"'},
            ) from None
        CALLER.set(caller)
        if request.match_info.http_exception is None:
            rules.check(caller, request.path)
    elif not (settings.mutual_tls or settings.allow_anonymous or _is_addressed_to(request, settings.http)):
        # Only loopback protects this mesh, and any web site can point a name of its own at loopback.
        raise web.HTTPForbidden(text="this mesh has no token, so ask for it as localhost or by its address\n")


def _is_addressed_to(request: web.Request, address: str) -> bool:
    try:
        host = request.url.host or ""
        return host in ("localhost", link.split_address(address)[0]) or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
