"""A worker's links to the other workers."""

import asyncio
from collections.abc import Callable, Mapping

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import link
from fnmesh_protos.transport.link import Link, Listener, Security
from fnmesh_protos.v1.link_pb2 import Message, Transfer
from fnmesh_protos.values import Portable


class Peers:
    """The links to the other workers.

    Each worker dials those that it sends to, so a link carries tensors one way.
    """

    def __init__(
        self,
        security: Security,
        coordinator_host: str,
        on_transfer: Callable[[Transfer, list[Portable]], None],
        on_values_lost: Callable[[Link, Message, Error], None],
        on_lost: Callable[[str], None],
        front_ends: Listener,
    ) -> None:
        """Front ends dial the same port as other workers do, and `front_ends` takes what they send."""
        self._front_ends = front_ends
        self._security = security
        # The coordinator's own workers listen where it does, which may be on every interface.
        self._coordinator_host = coordinator_host
        self._on_transfer = on_transfer
        self._on_values_lost = on_values_lost
        self._on_lost = on_lost
        self._addresses: dict[str, str] = {}
        self._links: dict[str, asyncio.Task[Link]] = {}
        self._names: dict[Link, str] = {}

    def update(self, addresses: Mapping[str, str]) -> None:
        """Notes where the named workers now are. A link to an earlier life of theirs is of no more use."""
        self._addresses.update(addresses)
        for stale in [old for old, name in self._names.items() if name in addresses]:
            del self._names[stale]
            stale.close()
        for name in addresses:
            self._links.pop(name, None)

    def close(self) -> None:
        self.update(dict(self._addresses))

    async def link_to(self, worker: str) -> Link:
        """Raises OSError if the worker cannot be reached."""
        if worker not in self._links:
            self._links[worker] = asyncio.create_task(self._dial(worker))
        dialing = self._links[worker]
        made = dialing.result() if dialing.done() else await asyncio.shield(dialing)
        if made.closed:
            # It closed as it opened, so no later event would say that what is sent on it is lost.
            self._names.pop(made, None)
            if self._links.get(worker) is dialing:
                del self._links[worker]
            raise ConnectionResetError
        return made

    async def _dial(self, worker: str) -> Link:
        try:
            made = await link.dial(
                link.dialable(self._addresses[worker], self._coordinator_host), self, self._security
            )
        except OSError:
            self._links.pop(worker, None)
            raise
        self._names[made] = worker
        return made

    def on_message(self, link: Link, message: Message, values: list[Portable]) -> None:
        if message.HasField("transfer"):
            self._on_transfer(message.transfer, values)
        else:
            self._front_ends.on_message(link, message, values)

    def on_values_lost(self, link: Link, message: Message, error: Error) -> None:
        if message.HasField("transfer"):
            self._on_values_lost(link, message, error)
        else:
            self._front_ends.on_values_lost(link, message, error)

    def on_close(self, link: Link) -> None:
        self._front_ends.on_close(link)
        if (worker := self._names.pop(link, None)) is not None:
            self._links.pop(worker, None)
            self._on_lost(worker)
