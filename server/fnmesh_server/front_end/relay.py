"""Passes the coordinator's own services through a front end's port, so that one address serves all."""

import asyncio
import contextlib
from typing import Any

import grpc

from fnmesh_server.front_end.coordinators import Coordinators

_SERVICES = ("/fnmesh.v1.Mesh/", "/fnmesh.v1.Monitor/")


class Relay(grpc.GenericRpcHandler):
    def __init__(self, coordinators: Coordinators) -> None:
        self._coordinators = coordinators

    def service(self, handler_call_details: Any) -> Any:
        if not (method := handler_call_details.method).startswith(_SERVICES):
            return None

        async def handle(requests: Any, context: Any) -> None:
            await _relay(self._coordinators.channel.stream_stream(method), context)

        return grpc.stream_stream_rpc_method_handler(handle)


async def _relay(method: Any, context: Any) -> None:
    """On the wire, every kind of RPC is two streams of bytes."""
    call = method(metadata=tuple(context.invocation_metadata() or ()), timeout=context.time_remaining())

    async def send_requests() -> None:
        with contextlib.suppress(
            grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError
        ):  # it has ended
            while isinstance(raw := await context.read(), bytes):
                await call.write(raw)
            await call.done_writing()

    sending = asyncio.create_task(send_requests())
    try:
        await context.send_initial_metadata(tuple(await call.initial_metadata() or ()))
        while isinstance(raw := await call.read(), bytes):
            await context.write(raw)
    except grpc.aio.AioRpcError as failure:
        await context.abort(failure.code(), failure.details(), tuple(failure.trailing_metadata() or ()))
    finally:
        sending.cancel()
        call.cancel()
