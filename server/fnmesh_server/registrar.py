"""Changes to the function library: made one at a time, stored before they show, and made only once."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeAlias

from google.protobuf.message import Message

from fnmesh_graph.library import Entry, Library, check_name
from fnmesh_protos.errors import Error
from fnmesh_server import records
from fnmesh_server.calls import Reply
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.outcomes import Key

# The entries that change, and the RPC's response.
Change: TypeAlias = tuple[Mapping[str, Entry], Message]


class Registrar:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._turn = asyncio.Lock()
        self._removals: dict[object, asyncio.Event] = {}

    async def change(self, key: Key, work_out: Callable[[Library], Change]) -> bytes:
        """Returns the response. A change that has begun is finished, even if its client goes away."""
        return await asyncio.shield(self._change(key, work_out))

    def removal(self, entry: Entry) -> asyncio.Event:
        return self._removals.setdefault(entry.identity, asyncio.Event())

    async def _change(self, key: Key, work_out: Callable[[Library], Change]) -> bytes:
        coordinator, namespace = self._coordinator, key[0]
        async with self._turn:
            if (earlier := coordinator.outcomes.find(key)) is not None:
                if isinstance(earlier, Error):
                    raise earlier
                return earlier.response
            check_name("namespace", namespace)
            changed, response = await asyncio.to_thread(work_out, coordinator.catalog.view(namespace).library)
            reply = Reply(response.SerializeToString(), [])
            if coordinator.recorder is not None:
                changes = [records.of_function(namespace, name, entry) for name, entry in changed.items()]
                await coordinator.recorder.written([*changes, *records.of_outcome(key, reply)])
            coordinator.catalog.open(namespace).library.apply(changed)
            coordinator.catalog.drop_if_empty(namespace)
            coordinator.outcomes.keep(key, reply, wrote=True)
            for entry in changed.values():
                if not entry.count:
                    coordinator.planner.forget(entry.identity)
                    self._removals.pop(entry.identity, asyncio.Event()).set()
            return reply.response
