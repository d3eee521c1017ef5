"""Frees the tensors that clients left on the workers, when they are dropped or their client goes away."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from fnmesh_server import limits
from fnmesh_server.arguments import Handle
from fnmesh_server.catalog import tensor_name
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.variables.calls import DeleteVariable


class Leases:
    """A client holds its tensors for as long as it has a stream open."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._streams: Counter[str] = Counter()
        self._tensors: dict[str, set[tuple[str, int]]] = {}  # the namespace and id of each, by client
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def connect(self, client: str) -> None:
        self._streams[client] += 1
        if expiry := self._expiries.pop(client, None):
            expiry.cancel()

    def disconnect(self, client: str) -> None:
        self._streams[client] -= 1
        if not self._streams[client]:
            del self._streams[client]
            self._start_countdown(client)

    def grant(self, client: str, namespace: str, ids: Iterable[int]) -> None:
        self._tensors.setdefault(client, set()).update((namespace, id) for id in ids)
        self._start_countdown(client)

    def release(self, client: str, namespace: str, id: int) -> None:
        if (namespace, id) in self._tensors.get(client, ()):
            self._tensors[client].remove((namespace, id))
            self._coordinator.submit(DeleteVariable(namespace=namespace, arguments=[Handle(tensor_name(id))]))

    def _start_countdown(self, client: str) -> None:
        if client in self._tensors and client not in self._streams and client not in self._expiries:
            self._expiries[client] = asyncio.get_running_loop().call_later(
                limits.LEASE_SECONDS, self._expire, client
            )

    def _expire(self, client: str) -> None:
        for namespace, id in list(self._tensors[client]):
            self.release(client, namespace, id)
        del self._tensors[client], self._expiries[client]
