"""Frees the tensors that clients left on the workers, when they are dropped or their client goes away."""

from collections import Counter

from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Reference, ResourceKey
from fnmesh_server.transactions.operations import DeleteVariable, Request


class Leases:
    """A client holds its tensors for as long as it has a session open."""

    def __init__(self, coordinator: Coordinator, catalog: Catalog) -> None:
        self.sessions: Counter[str] = Counter()  # by client
        self._coordinator = coordinator
        self._catalog = catalog
        self._seconds_away: dict[str, int] = {}

    def release(self, client: str, key: ResourceKey) -> None:
        if key in self._catalog.leased.get(client, ()):
            self._coordinator.start(Request(DeleteVariable(Reference(key))))

    def tick(self) -> None:
        self.sessions = +self.sessions
        away = self._catalog.leased.keys() - self.sessions.keys()
        self._seconds_away = {client: self._seconds_away.get(client, 0) + 1 for client in away}
        for client in [client for client in away if self._seconds_away[client] > limits.LEASE_SECONDS]:
            del self._seconds_away[client]
            for key in list(self._catalog.leased.get(client, ())):
                self.release(client, key)
