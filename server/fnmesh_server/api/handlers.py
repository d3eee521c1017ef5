"""Joins methods to gRPC: it checks the token, parses requests, and turns errors into statuses."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.transport import leaders, rpc
from fnmesh_server.auth import rules
from fnmesh_server.auth.callers import ANYONE, CALLER, RevokedError
from fnmesh_server.auth.guard import Guard
from fnmesh_server.cluster.gate import refusal_for_now
from fnmesh_server.failures import as_error
from fnmesh_server.state.resources import DEFAULT_NAMESPACE
from fnmesh_server.tasks import first_of

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Message)


def parse(kind: type[M], raw: bytes) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise invalid(
            f"the bytes are not a {kind.DESCRIPTOR.full_name} message, or it is nested too deeply"
        ) from None


def takes_bytes(method: F) -> F:
    """Marks a method that parses its request and serializes its response itself."""
    vars(method)["takes_bytes"] = True
    return method


def service_handler(descriptor: ServiceDescriptor, service: object) -> grpc.GenericRpcHandler:
    """Serves each RPC that `service` has a method for.

    A method takes the request and the context. One for a stream of requests takes only the context, and
    reads and writes bytes itself. One for a stream of responses is a generator. A request that is parsed
    here is refused if its token is not for its namespace; a method that parses its own must see to that.
    """
    handlers = {
        method.name: _handler(method, getattr(service, method.name))
        for method in descriptor.methods
        if hasattr(service, method.name)
    }
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


def _handler(descriptor: MethodDescriptor, method: Callable[..., Any]) -> Any:
    request_kind = message_factory.GetMessageClass(descriptor.input_type)
    is_raw = getattr(method, "takes_bytes", False)
    has_namespace = "namespace" in descriptor.input_type.fields_by_name

    def request_in(raw: bytes) -> Any:
        request: Any = parse(request_kind, raw)
        if has_namespace:
            CALLER.get().require_namespace(request.namespace or DEFAULT_NAMESPACE, descriptor.name)
        return request

    async def answer(raw: Any, context: Any) -> bytes | None:
        if is_raw:
            encoded: bytes = await method(raw, context)
            return encoded
        if descriptor.client_streaming:
            response = await method(context)
        elif inspect.isasyncgenfunction(method):
            async with contextlib.aclosing(method(request_in(raw), context)) as items:
                async for item in items:
                    await context.write(item.SerializeToString())
            return None
        else:
            response = await method(request_in(raw), context)
        return None if response is None else bytes(response.SerializeToString())

    async def handle(raw: Any, context: Any) -> bytes | None:
        try:
            if (caller := CALLER.get()) is ANYONE:
                return await answer(raw, context)
            async with caller.until_revoked():
                return await answer(raw, context)
        except RevokedError:
            # With no failure in the trailers, the client sends the request again, and is judged anew.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the token has been revoked or changed")
            raise
        except Error as error:
            await _abort(context, error)
        except grpc.aio.BaseError:
            raise
        except Exception as exception:
            if context.done():
                return None
            await _abort(context, as_error(exception))

    arity = {False: "unary", True: "stream"}
    return getattr(
        grpc, f"{arity[descriptor.client_streaming]}_{arity[descriptor.server_streaming]}_rpc_method_handler"
    )(handle)


async def _abort(context: Any, error: Error) -> NoReturn:
    await context.abort(*rpc.to_status(error))
    raise AssertionError("abort always raises")


class TokenCheck(grpc.aio.ServerInterceptor):
    """Judges a request's token and role before reading it, and sets `CALLER`. Health checks need no token."""

    def __init__(self, guard: Guard, is_standing_by: Callable[[], bool] = lambda: False) -> None:
        self._guard = guard
        self._is_standing_by = is_standing_by

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if not (method := handler_call_details.method).startswith("/grpc.health.v1.Health/"):
            action = method.rpartition("/")[2]
            given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
            try:
                caller = self._guard.identify(given, action)
                rules.check(caller, action)
            except Error as error:
                if self._is_standing_by():  # its file of tokens may be older than the leader's
                    return refusal_for_now(leaders.STANDING_BY)
                return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, error))
            CALLER.set(caller)
        return await continuation(handler_call_details)


async def _refuse(error: Error, requests: Any, context: Any) -> NoReturn:
    await _abort(context, error)


class HealthChecks(health.aio.HealthServicer):  # type: ignore[misc]
    """The library's own watches never end, and would make every shutdown wait for them."""

    def __init__(self, closing: asyncio.Event) -> None:
        super().__init__()
        self._closing = closing

    async def Watch(self, request: Any, context: Any) -> None:
        await first_of(super().Watch(request, context), self._closing.wait())
