"""Joins methods to gRPC: it checks the token, parses requests, and turns errors into statuses."""

import asyncio
import contextlib
import hmac
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.transport import rpc
from fnmesh_server.failures import as_error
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
    reads and writes bytes itself. One for a stream of responses is a generator.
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

    async def handle(raw: Any, context: Any) -> bytes | None:
        try:
            if is_raw:
                answer: bytes = await method(raw, context)
                return answer
            if descriptor.client_streaming:
                response = await method(context)
            elif inspect.isasyncgenfunction(method):
                async with contextlib.aclosing(method(parse(request_kind, raw), context)) as items:
                    async for item in items:
                        await context.write(item.SerializeToString())
                return None
            else:
                response = await method(parse(request_kind, raw), context)
            return None if response is None else bytes(response.SerializeToString())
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
    """Refuses a request without the token before reading it. Health checks need none."""

    def __init__(self, token: str) -> None:
        ((self._header, expected),) = rpc.credentials(token)
        self._expected = expected.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get(self._header, "")
        is_probe = handler_call_details.method.startswith("/grpc.health.v1.Health/")
        if is_probe or hmac.compare_digest(given.encode(errors="replace"), self._expected):
            return await continuation(handler_call_details)
        problem = "the token is wrong" if given else "this mesh needs a token"

        async def refuse(requests: Any, context: Any) -> NoReturn:
            await _abort(
                context,
                Error(
                    grpc.StatusCode.UNAUTHENTICATED,
                    f"{problem}; set {rpc.TOKEN_VARIABLE}, pass token= in Python, "
                    "or send the header 'authorization: Bearer TOKEN'",
                ),
            )

        return grpc.stream_stream_rpc_method_handler(refuse)


class HealthChecks(health.aio.HealthServicer):  # type: ignore[misc]
    """The library's own watches never end, and would make every shutdown wait for them."""

    def __init__(self, closing: asyncio.Event) -> None:
        super().__init__()
        self._closing = closing

    async def Watch(self, request: Any, context: Any) -> None:
        await first_of(super().Watch(request, context), self._closing.wait())
