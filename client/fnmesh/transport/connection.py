"""A client's identity and settings, and which failures are worth another try."""

import itertools
import os
import re
import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from fnmesh.transport import proxies
from fnmesh_protos.errors import Error, failed_precondition, unavailable
from fnmesh_protos.transport import leaders, rpc
from fnmesh_protos.transport.tls import TLS

# A wrong address should fail soon, and a server that is just starting should not.
FIRST_CONTACT_SECONDS = 3
# The codes with which gRPC itself reports a broken connection or a server that went away.
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)
_SILENT = "it has stopped answering; check that its process is neither suspended nor out of memory"
_CAUSES = {
    "ping timeout": _SILENT,
    "locally cancelled": _SILENT,  # by `channels`, when it gives a coordinator up
    "connection attempt timed out": "it does not answer; check the address, and that it is not suspended",
    "status: 502": "a proxy answers there, but the coordinator behind it does not; see the proxy's error log",
    "http1.x server": "that port speaks HTTP; give the address of --listen, not of --http",
    "wrong_version_number": "it does not use TLS; leave out the TLS settings",
    "hostname verification": "its certificate is for another host; dial a name that the certificate lists",
    "certificate_verify_failed": "its certificate is not trusted; give its authority in the TLS settings",
}


class Connection:
    def __init__(
        self,
        address: str,
        namespace: str = "default",
        token: str | None = None,
        tls: TLS | bool | str | os.PathLike[str] | None = None,
        has_ended: Callable[[], bool] = lambda: False,
        shares_memory: bool = False,
    ) -> None:
        """`has_ended` says that the coordinator is known to be gone for good."""
        self.address = address
        self.addresses = leaders.split(address)
        self.namespace = namespace
        self.metadata = rpc.credentials(os.environ.get(rpc.TOKEN_VARIABLE) if token is None else token)
        self.shares_memory = shares_memory
        self.closed = False
        self.has_met_standby = False
        self.tls = tls if isinstance(tls, TLS) else TLS(None if tls is True else tls) if tls else None
        # The call ids that will not be sent again. The next frame tells of them.
        self.settled: deque[str] = deque()
        self._has_ended = has_ended
        self.client_id, self._counter, self._pid = secrets.token_hex(8), itertools.count(), os.getpid()

    def check_open(self) -> None:
        if self.closed:
            raise failed_precondition("the mesh is closed; use it inside its `with` block")
        if os.getpid() != self._pid:
            raise failed_precondition("a mesh does not survive a fork; connect again in a spawned process")

    def new_call_id(self) -> str:
        return f"{self.client_id}-{next(self._counter)}"

    def final_error(self, failure: Any, out_of_patience: bool, size: int = 0) -> Error | None:
        """Returns what to tell the user about a failed RPC, or None if it should be tried again.

        `size` is the request's bytes, where they are known.
        """
        if self.closed:
            return Error(grpc.StatusCode.CANCELLED, "the mesh was closed")
        if failure is None:
            return None  # the coordinator ended a stream in good order, to shut down
        if reported := rpc.reported_error(failure):
            return reported
        if failure.code() not in _TRANSIENT:
            return Error(failure.code(), f"{self.address}: {failure.details()}")
        self.has_met_standby |= failure.details() == leaders.STANDING_BY
        if self._has_ended():
            return unavailable("the mesh's coordinator has died; start another mesh")
        if out_of_patience and proxies.is_cut(failure):
            return proxies.cut_error(self.address, failure, size)
        if out_of_patience:
            advice = self._diagnose(failure.details() or "")
            return unavailable(f"cannot reach a coordinator at {self.address}: {advice}")
        return None

    def _diagnose(self, details: str) -> str:
        """Returns advice for a connection that failed. gRPC gives the cause only in words, so any that are
        not known here are passed on.
        """
        if re.match(r"https?://", self.address):
            return "an address is HOST:PORT, with no http://"
        if details == leaders.STANDING_BY:
            return "no leader is there, only a standby; list all the coordinators, as in a:7420,b:7420"
        # For a host's name, gRPC reports one of its addresses, and another may have answered.
        if "Connection refused" in details and any(f":{address}:" in details for address in self.addresses):
            return "nothing listens there; start `fnmesh serve`, or give its address"
        for sign, advice in _CAUSES.items():
            if sign in details.lower():
                return advice
        if self.tls is None and re.search("Socket closed|reset by peer", details):
            return "it hung up; if it uses TLS, check the TLS settings (--tls-ca, or tls= in Python)"
        return f"check the address, the TLS settings, and that `fnmesh serve` is running ({details})"
