"""A client's connection to a coordinator. It sends a request again, by its id, when the connection breaks."""

import functools
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from fnmesh_protos.errors import Error, failed_precondition, unavailable
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.tls import TLS
from fnmesh_protos.v1 import mesh_pb2

MESH = mesh_pb2.DESCRIPTOR.services_by_name["Mesh"].methods_by_name
RECONNECT_SECONDS = 60  # for one outage
# From a call's first outage. It is well within the time for which the coordinator keeps outcomes.
RESEND_SECONDS = 300
RETRY_PAUSE_SECONDS = 0.05
# The codes with which gRPC itself reports a broken connection or a server that went away.
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)
_CAUSES = {
    "http1.x server": "that port speaks HTTP; give the address of --listen, not of --http",
    "wrong_version_number": "it does not use TLS; leave out the TLS settings",
    "hostname verification": "its certificate is for another host; dial a name that the certificate lists",
    "certificate_verify_failed": "its certificate is not trusted; give its authority in the TLS settings",
}


class Connection:
    def __init__(
        self,
        address: str,
        namespace: str,
        token: str | None,
        tls: TLS | None,
        has_ended: Callable[[], bool] = lambda: False,
        shares_memory: bool = False,
    ) -> None:
        """`has_ended` says that the coordinator is known to be gone for good."""
        self.address = address
        self.namespace = namespace
        self.metadata = rpc.credentials(token)
        self.shares_memory = shares_memory
        self.closed = False
        self.breaks = 0  # how many unary RPCs have had to be sent again
        self._tls = tls
        self._has_ended = has_ended
        self._channels: list[grpc.Channel] = []
        self.channel = self.open_channel()
        # Apart, so that calls do not wait behind a model's bytes. It connects when it is first used.
        self.bulk_channel = self.open_channel()
        self._bound = functools.cache(functools.partial(rpc.bind_method, self.channel))
        self.client_id, self._counter, self._pid = secrets.token_hex(8), itertools.count(), os.getpid()

    def open_channel(self) -> grpc.Channel:
        self._channels.append(rpc.open_channel(self.address, self._tls))
        return self._channels[-1]

    def close(self) -> None:
        self.closed = True
        for channel in self._channels:
            channel.close()

    def check_open(self) -> None:
        if self.closed:
            raise failed_precondition("the mesh is closed; use it inside its `with` block")
        if os.getpid() != self._pid:
            raise failed_precondition("a mesh does not survive a fork; connect again in a spawned process")

    def new_call_id(self) -> str:
        return f"{self.client_id}-{next(self._counter)}"

    def request(self, method: MethodDescriptor, request: Any, patience: float = RECONNECT_SECONDS) -> Any:
        """A unary RPC. `patience` is how long the coordinator may be out of reach."""
        lost_at = None
        while True:
            self.check_open()
            try:
                return self._bound(method)(request, metadata=self.metadata)
            except grpc.RpcError as failure:
                lost_at = lost_at or time.monotonic()
                if error := self.final_error(failure, time.monotonic() - lost_at > patience):
                    raise error from None
            self.breaks += 1
            time.sleep(RETRY_PAUSE_SECONDS)

    def final_error(self, failure: Any, out_of_patience: bool) -> Error | None:
        """What to tell the user about a failed RPC, or None if it should be tried again."""
        if self.closed:
            return Error(grpc.StatusCode.CANCELLED, "the mesh was closed")
        if failure is None:
            return None  # the coordinator ended a stream in good order, to shut down
        if reported := rpc.reported_error(failure):
            return reported
        if failure.code() not in _TRANSIENT:
            return Error(failure.code(), f"{self.address}: {failure.details()}")
        if self._has_ended():
            return unavailable("the mesh's coordinator has died; start another mesh")
        if out_of_patience:
            advice = self._diagnose(failure.details() or "")
            return unavailable(f"cannot reach a coordinator at {self.address}: {advice}")
        return None

    def _diagnose(self, details: str) -> str:
        """gRPC gives the cause only in words, so any that are not known here are passed on."""
        if re.match(r"https?://", self.address):
            return "an address is HOST:PORT, with no http://"
        # For a host's name, gRPC reports one of its addresses, and another may have answered.
        if "Connection refused" in details and f":{self.address}:" in details:
            return "nothing listens there; start `fnmesh serve`, or give its address"
        for sign, advice in _CAUSES.items():
            if sign in details.lower():
                return advice
        if self._tls is None and re.search("Socket closed|reset by peer", details):
            return "it hung up; if it uses TLS, check the TLS settings (--tls-ca, or tls= in Python)"
        return f"check the address, the TLS settings, and that `fnmesh serve` is running ({details})"
