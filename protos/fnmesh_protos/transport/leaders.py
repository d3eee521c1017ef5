"""How a client or a front end finds the leader among several coordinators.

It watches one of gRPC's standard health checks on each, which needs no token. So it learns of a new leader
from that leader itself, even while the old one is frozen or cut off and says nothing.
"""

from collections.abc import Sequence
from typing import Any

from fnmesh_protos.errors import invalid

# SERVING from the leader, NOT_SERVING from a standby, and UNKNOWN from a leader whose lease has run out.
SERVICE = "fnmesh.v1.Leader"
STANDING_BY = "it is standing by, and another coordinator leads or is about to"
RETRY_SECONDS = 0.2

# The messages have one field each. They are written out so that the client needs no library for them.
_REQUEST = b"\x0a" + bytes([len(SERVICE)]) + SERVICE.encode()
_SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
# In these targets of gRPC's, a comma has another meaning.
_WHOLE = ("unix:", "unix-abstract:", "ipv4:", "ipv6:")


def split(addresses: str) -> list[str]:
    """Returns the addresses in a list such as "a:7420,b:7420"."""
    if addresses.startswith(_WHOLE) or "," not in addresses:
        return [addresses]
    parts = [part.strip() for part in addresses.split(",")]
    if not all(parts):
        raise invalid(f"{addresses!r} has an empty address; write a list such as a:7420,b:7420")
    return list(dict.fromkeys(parts))


def watch(channel: Any) -> Any:
    """Starts the RPC whose responses `Choice.report` takes."""
    return channel.unary_stream("/grpc.health.v1.Health/Watch")(_REQUEST, wait_for_ready=True)


class Choice:
    """Chooses a coordinator by what each has last said of itself."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.address = addresses[0]
        self._ranks: dict[str, int] = {}  # the latest report last

    def report(self, address: str, response: bytes | None) -> bool:
        """Takes a watch's response, or None for its end. Returns whether the choice has changed."""
        self._ranks.pop(address, None)
        if response not in (None, NOT_SERVING):
            self._ranks[address] = 2 if response == _SERVING else 1
        best = max(reversed(self._ranks), key=self._ranks.__getitem__, default=self.address)
        # Of two that say that they lead, the earlier has yet to notice that it does not.
        is_better = self._ranks.get(best) == 2 or self._ranks.get(best, 0) > self._ranks.get(self.address, 0)
        if best == self.address or not is_better:
            return False
        self.address = best
        return True
