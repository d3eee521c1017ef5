"""TensorFlow Serving's REST API."""

import asyncio
import contextlib
import logging
import math
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from grpc import StatusCode
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from fnmesh_protos.errors import Error, exhausted, invalid, not_found
from fnmesh_protos.settings import ServingSettings
from fnmesh_protos.transport import link
from fnmesh_protos.v1.serving_pb2 import ModelSpec, MultiInferenceRequest
from fnmesh_server import limits
from fnmesh_server.api.prediction import NAMESPACE_HEADER, Admit
from fnmesh_server.api.requests import permitted_namespace
from fnmesh_server.auth import rules
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.auth.guard import Guard
from fnmesh_server.failures import as_error
from fnmesh_server.front_end import json_requests, json_responses
from fnmesh_server.http import is_our_fault
from fnmesh_server.serving import methods
from fnmesh_server.serving.inference import Inference, ModelRequest
from fnmesh_server.serving.routes import Version
from fnmesh_server.state.outcomes import result_bytes
from fnmesh_server.tasks import on_thread_if_large

_CHOICE = r"(?:/versions/(?P<version>\d+)|/labels/(?P<label>[^/:]+))?"
_PATHS = {
    "POST": re.compile(
        rf"/v1/models/(?P<name>[^/:]+){_CHOICE}:(?P<verb>classify|regress|predict)", re.I | re.A
    ),
    "GET": re.compile(rf"/v1/models(?:/(?P<name>[^/:]+))?{_CHOICE}(?:/(?P<verb>metadata))?", re.I | re.A),
}
# The RPC that each verb stands for.
_RPCS = {
    "": "GetModelStatus",
    "metadata": "GetModelMetadata",
    "predict": "Predict",
    "classify": "Classify",
    "regress": "Regress",
}
_METHODS = {"classify": methods.CLASSIFY, "regress": methods.REGRESS}
_STATUSES = {
    StatusCode.CANCELLED: 499,
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.DEADLINE_EXCEEDED: 504,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.ABORTED: 409,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.UNAUTHENTICATED: 401,
}
_HEADERS = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}
# JSON takes about this many times as long to read or write as a copy of its bytes, or of its tensors', does.
_JSON_COST = 8
# What is left to the requests when a stalled body has used up the time to stop. To aiohttp, 0 means for ever.
_LAST_SECONDS = 0.1


class _BodyError(Error):
    """A refusal of a request's body, which has an HTTP status of its own."""

    def __init__(self, status: int, error: Error) -> None:
        super().__init__(error.code, error.message)
        self.status = status


@dataclass
class RestApi:
    inference: Inference
    admit: Admit
    settings: ServingSettings
    guard: Guard
    metrics_path: str
    metrics: Callable[[], Awaitable[bytes]]
    max_unproven: int  # so that slow senders cannot use up the files that gRPC and other clients need

    def __post_init__(self) -> None:
        self._headers = _HEADERS | (_CORS_HEADERS if self.settings.allows_cors else {})
        self._body_bytes = 0  # of the requests in progress
        self._arriving: set[asyncio.Future[None]] = set()  # one for each body that is still being sent
        self._unproven: dict[object, asyncio.TimerHandle] = {}  # connections that have yet to send a request

    async def listen(self, context: ssl.SSLContext | None, shares_port: bool) -> str:
        """Starts to serve, and returns the address with the port that it got."""
        logging.getLogger("aiohttp.server").addFilter(is_our_fault)
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=limits.REST_IDLE_SECONDS,
        )
        host, port = link.split_address(self.settings.rest)
        self._listener = await asyncio.get_running_loop().create_server(
            self._accept, host, port, ssl=context, reuse_port=shares_port, backlog=limits.MAX_CALLS
        )
        return link.join_address(host, self._listener.sockets[0].getsockname()[1])

    async def stop(self, patience: float) -> None:
        self._listener.close()
        deadline = time.monotonic() + patience
        # aiohttp reads no more from a connection once it is closing, even in the middle of a request.
        if self._arriving:
            await asyncio.wait(self._arriving, timeout=patience)
        self._server.pre_shutdown()
        await self._server.shutdown(max(deadline - time.monotonic(), _LAST_SECONDS))

    def _accept(self) -> Any:
        """aiohttp closes a connection that idles after a request, but not one that never sends its first."""
        if len(self._unproven) >= self.max_unproven:
            self._close_unproven(next(iter(self._unproven)))
        connection = self._server()
        loop = asyncio.get_running_loop()
        self._unproven[connection] = loop.call_later(
            limits.REST_IDLE_SECONDS, self._close_unproven, connection
        )
        return connection

    def _close_unproven(self, connection: Any) -> None:
        self._unproven.pop(connection).cancel()
        connection.force_close()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if (timer := self._unproven.pop(request.protocol, None)) is not None:
            timer.cancel()
        try:
            if request.method == "OPTIONS" and self.settings.allows_cors:
                return web.Response(headers=self._headers)
            CALLER.set(self.guard.identify(request.headers.get("Authorization", ""), "REST"))
            if request.path == self.metrics_path:
                rules.check(CALLER.get(), "/metrics")
                return web.Response(
                    body=await self.metrics(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
                )
            response = web.Response(body=await self._answer(request), headers=self._headers)
        except Exception as exception:
            error = as_error(exception)
            status = error.status if isinstance(error, _BodyError) else _STATUSES.get(error.code, 500)
            response = web.Response(body=json_responses.error(error), status=status, headers=self._headers)
            if not request.content.at_eof():
                response.force_close()
        if not self._listener.is_serving():
            response.force_close()  # so that the client takes its next request elsewhere
        return response

    async def _answer(self, request: web.BaseRequest) -> bytes:
        path, seconds = request.rel_url.raw_path, self.settings.rest_seconds
        if request.method not in _PATHS or not (found := _PATHS[request.method].fullmatch(path)):
            refuse = invalid if path.lower().startswith("/v1/") else not_found
            raise refuse(
                f"Malformed request: {request.method} {path}; "
                "GET /v1/models/NAME, or POST /v1/models/NAME:predict"
            )
        verb = (found["verb"] or "").lower()
        rules.check(CALLER.get(), action := _RPCS[verb])
        namespace, spec = permitted_namespace(request.headers.get(NAMESPACE_HEADER, ""), action), _spec(found)
        if not verb:
            return json_responses.status(self.inference.routes.status(namespace, spec))
        if verb == "metadata":
            return json_responses.metadata(self.inference.routes.find(namespace, spec))
        deadline = time.perf_counter() + seconds if seconds > 0 else math.inf
        body = bytearray()
        try:
            with self._awaiting_body():
                await self._read(request, body)
            with self.admit(namespace, len(body)):
                return await self._infer(ModelRequest(namespace, spec, action, "REST", deadline), bytes(body))
        finally:
            self._body_bytes -= len(body)

    @contextlib.contextmanager
    def _awaiting_body(self) -> Iterator[None]:
        self._arriving.add(arrival := asyncio.Future[None]())
        try:
            yield
        finally:
            self._arriving.remove(arrival)
            arrival.set_result(None)

    async def _read(self, request: web.BaseRequest, body: bytearray) -> None:
        """Reads the body as it is decompressed, and refuses it as soon as it passes a limit."""
        too_large = f"the request has more than {limits.MAX_REST_BYTES:,} bytes; send fewer rows, or use gRPC"
        if (request.content_length or 0) > limits.MAX_REST_BYTES:
            raise _BodyError(413, exhausted(too_large))
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport is not None:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        seconds = self.settings.rest_seconds if self.settings.rest_seconds > 0 else limits.REST_IDLE_SECONDS
        try:
            async with asyncio.timeout(None if request.content.is_eof() else seconds):
                while chunk := await request.content.readany():
                    body += chunk
                    self._body_bytes += len(chunk)
                    if len(body) > limits.MAX_REST_BYTES:
                        raise _BodyError(413, exhausted(too_large))
                    if self._body_bytes > limits.MAX_REST_TOTAL_BYTES and len(body) > limits.SMALL_CALL_BYTES:
                        raise exhausted("the server is holding too many large requests; try again")
        except TimeoutError:
            late = Error(
                StatusCode.DEADLINE_EXCEEDED, f"the request's body did not arrive in {seconds:g} seconds"
            )
            raise _BodyError(408, late) from None
        except web.RequestPayloadError as error:
            raise invalid(f"the request's body cannot be read: {' '.join(str(error).split())}") from None

    async def _infer(self, routed: ModelRequest, body: bytes) -> bytes:
        cost = _JSON_COST * len(body)

        async def work(version: Version) -> bytes:
            document = await on_thread_if_large(cost, json_requests.parse, body)
            routed.spec.signature_name = key = json_requests.signature_name(document)
            if method := _METHODS.get(routed.api.lower()):
                task = MultiInferenceRequest.Task(model_spec=routed.spec, method_name=method)
                given = await on_thread_if_large(cost, json_requests.examples, document)
                (result,) = await self.inference.on_examples(version, [task], given, routed.deadline)
                return await on_thread_if_large(
                    _JSON_COST**2 * result.ByteSize(), json_responses.results, result
                )
            as_rows = "instances" in document
            inputs = await on_thread_if_large(
                cost, json_requests.predict_inputs, document, version.signature(key)
            )
            del document  # it takes many times the memory of the tensors
            outputs = await self.inference.run(methods.predict(version, key, inputs), routed.deadline)
            if (size := result_bytes(outputs.values())) > limits.MAX_REST_BYTES:
                raise exhausted(
                    "the call ran, but its outputs are too large for JSON; send fewer rows, or use gRPC"
                )
            return await on_thread_if_large(_JSON_COST * size, json_responses.predictions, outputs, as_rows)

        return await self.inference.answer(routed, work)


def _spec(path: re.Match[str]) -> ModelSpec:
    if not path["name"]:
        raise invalid("Missing model name in request; ask for /v1/models/NAME")
    spec = ModelSpec(name=unquote(path["name"]))
    if path["label"]:
        spec.version_label = unquote(path["label"])
    elif path["version"]:
        try:
            spec.version.value = int(path["version"])
        except ValueError:
            raise invalid(f"Failed to convert version: {path['version']} to numeric.") from None
    return spec
