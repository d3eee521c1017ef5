"""Takes in the workers that join, and forgets the values of those that have gone."""

from collections.abc import Iterable, Iterator, Sequence

from fnmesh_protos.transport import link_versions
from fnmesh_protos.v1.link_pb2 import Message, Peers, Welcome
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Member
from fnmesh_server.transactions import copies
from fnmesh_server.transactions.actions import Reload, Send
from fnmesh_server.transactions.calls import Call


class Arrivals:
    """A worker is reloaded once the calls that were being recorded as it joined are part of the state."""

    def __init__(self, catalog: Catalog, is_durable: bool) -> None:
        self._catalog = catalog
        self._is_durable = is_durable
        self._awaited: dict[str, set[Call]] = {}  # for each worker, the records that its reload waits for

    def on_join(
        self, worker: Member, connected: Sequence[Member], recording: Iterable[Call]
    ) -> list[Send | Reload]:
        self._awaited[worker.name] = set(recording)
        return [*_greetings(worker, connected), *self._due_reloads()]

    def on_recorded(self, call: Call) -> list[Reload]:
        for awaited in self._awaited.values():
            awaited.discard(call)
        return list(self._due_reloads())

    def on_gone(self, worker: str) -> None:
        self._awaited.pop(worker, None)
        self._lose_values(worker)

    def _due_reloads(self) -> Iterator[Reload]:
        for name in [name for name, awaited in self._awaited.items() if not awaited]:
            del self._awaited[name]
            self._lose_values(name)
            held = self._catalog.resources_on(name)
            yield Reload(name, [resource.number for resource in held if not resource.info.lost])

    def _lose_values(self, worker: str) -> None:
        for change in copies.after_loss(worker, self._catalog, self._is_durable):
            self._catalog.apply(change)


def _greetings(newcomer: Member, connected: Sequence[Member]) -> Iterator[Send]:
    """Yields the newcomer's name and every address for it, and its address for the others."""
    yield Send(newcomer.name, Message(welcome=Welcome(name=newcomer.name, link=link_versions.OWN)))
    for worker in connected:
        news = connected if worker is newcomer else [newcomer]
        yield Send(worker.name, Message(peers=Peers(addresses={own.name: own.join.address for own in news})))
