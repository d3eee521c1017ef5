"""Tells a client when a function is removed."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from fnmesh.connection import MESH, Connection
from fnmesh_protos.errors import Error
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import GetFunctionRequest

_PAUSE_SECONDS = 0.25


def watch(connection: Connection, name: str, on_removed: Callable[[], object]) -> None:
    """Returns once the watch has begun. It goes on across broken connections, until the mesh is closed."""
    request = GetFunctionRequest(namespace=connection.namespace, name=name)
    events = _events(connection, request)
    next(events, None)

    def wait() -> None:
        try:
            is_removed = any(event.removed for event in events)
        except Error as error:
            is_removed = error.code is grpc.StatusCode.NOT_FOUND  # while the connection was down
        if is_removed:
            on_removed()

    threading.Thread(target=wait, name="fnmesh-watch", daemon=True).start()


def _events(connection: Connection, request: GetFunctionRequest) -> Iterator[Any]:
    method = rpc.bind_method(connection.channel, MESH["WatchFunction"])
    has_begun = False
    while not connection.closed:
        try:
            for event in method(request, metadata=connection.metadata):
                has_begun = True
                yield event
        except grpc.RpcError as failure:
            if error := connection.final_error(failure, out_of_patience=not has_begun):
                raise error from None
        time.sleep(_PAUSE_SECONDS)
