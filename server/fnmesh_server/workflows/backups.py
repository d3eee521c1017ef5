"""Copies a running mesh as the records of a journal, from which another mesh can start.

Every scope queues for the locks of its variables in the same turn of the event loop. So the copy has the
effects of just the calls that arrived before that, and a long call delays only the writers of its own scope.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.errors import unavailable
from fnmesh_protos.transport import rpc, wire
from fnmesh_protos.v1.mesh_pb2 import BackupFrame
from fnmesh_protos.values import Composite
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.journal import records
from fnmesh_server.planning import sources
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import (
    Change,
    SetFunction,
    SetModel,
    SetResource,
    SetRoster,
    SetValue,
    SetWatch,
)
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.resources import Resource, ResourceKey, ResourceKind, Scope
from fnmesh_server.workflows import snapshots
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.snapshots import Moment
from fnmesh_storage.bundle.reader import BLOCK_BYTES
from fnmesh_storage.journal import FORMAT_VERSION, Delete


class Backup:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        membership: Membership,
        send: Callable[[BackupFrame], Awaitable[None]],
    ) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._membership = membership
        self._send = send
        self._sending = asyncio.Lock()  # for one record
        self._reading = asyncio.Lock()  # for one scope, so that few blocks are in memory
        self._summary = BackupFrame.Summary(format=FORMAT_VERSION)
        self._workers: set[str] = set()

    async def run(self) -> None:
        catalog = self._catalog
        definitions = [
            *self._functions(),
            *self._models(),
            SetRoster((), self._membership.replacements_of_removed()),
        ]
        # The first variable of a namespace may be on its way.
        scopes = {Scope(name) for name in catalog.namespaces()}
        scopes.update(key.scope for key in self._locked_keys() if not key.scope.is_private)
        scopes.update(x.model.replicas[0].scope for x in definitions if isinstance(x, SetModel))
        try:
            async with asyncio.TaskGroup() as group:
                for scope in sorted(scopes):
                    group.create_task(self._copy(scope, catalog.model_changes))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        for change in definitions:
            await self._store(change)
        self._summary.workers.extend(sorted(self._workers))
        await self._send(BackupFrame(summary=self._summary))

    def _functions(self) -> Iterator[Change]:
        for namespace in self._catalog.namespaces():
            for name, entry in self._catalog.namespace(namespace).library.entries.items():
                self._summary.functions += 1
                yield SetFunction(namespace, name, entry)

    def _models(self) -> Iterator[Change]:
        """Yields each model with one replica. The mesh that starts from the copy makes the others."""
        replicas = Replicas(self._catalog, self._membership)
        for model in self._catalog.models():
            whole = replicas.usable(model) or [
                own for own in model.replicas if not self._catalog.is_lost(own)
            ]
            if whole:
                self._summary.models += 1
                yield SetModel(model.with_replicas(whole[:1]))
            else:
                self._summary.lost.append(f"{model.namespace}/{model.name}")
        for watch in self._catalog.watches():
            yield SetWatch(watch.namespace, watch.config.name, watch)

    def _locked_keys(self) -> Iterator[ResourceKey]:
        """Yields the variables that calls in progress use, some of which those calls have yet to make."""
        for what in self._coordinator.locked():
            if isinstance(what, ResourceKey) and what.kind is ResourceKind.VARIABLE:
                yield what

    def _keys_in(self, scope: Scope) -> list[ResourceKey]:
        keys = []
        for key in sorted({*self._catalog.variable_keys(scope), *self._locked_by_scope.get(scope, ())}):
            shards = self._catalog.shards(first) if (first := self._catalog.get(key)) else []
            if any(shard.info.lost for shard in shards):
                self._summary.lost.append(f"{scope.name}/{key.name}")
                continue
            # To wait for a worker would keep the scope's other writers waiting too.
            if away := [shard.worker for shard in shards if not self._membership.are_up([shard.worker])]:
                raise unavailable("a worker that holds variables is not up; try again once it is").at(
                    worker=away[0]
                )
            keys.append(key)
        return keys

    @functools.cached_property
    def _locked_by_scope(self) -> dict[Scope, list[ResourceKey]]:
        found: dict[Scope, list[ResourceKey]] = {}
        for key in self._locked_keys():
            found.setdefault(key.scope, []).append(key)
        return found

    async def _copy(self, scope: Scope, model_changes: int) -> None:
        if model_changes != self._catalog.model_changes:
            raise unavailable("a model changed just as the backup began; try again")
        async with (
            snapshots.one_moment(self._coordinator, self._catalog, self._keys_in(scope)) as moment,
            # A scope that could not be pinned keeps its writers waiting, so it does not wait its turn.
            self._reading if moment.pins else contextlib.nullcontext(),
        ):
            self._summary.variables += 0 if scope.is_private else len(moment.shards)
            if moment.shards and not moment.pins and not scope.is_private:
                self._summary.delayed.append(scope.name)
            for shard in (shard for shards in moment.shards.values() for shard in shards):
                self._workers.add(shard.worker)
                async for change in _changes(moment, shard):
                    await snapshots.unless_stalled(self._store(change), moment.delays_others)

    async def _store(self, change: Change) -> None:
        async with self._sending:
            for write in records.encode(change):
                assert not isinstance(write, Delete)
                key = write.key
                for data in _chunks(write.data):
                    self._summary.bytes += len(data)
                    await self._send(BackupFrame(key=key, data=data))
                    key = ""


async def _changes(moment: Moment, shard: Resource) -> AsyncIterator[Change]:
    """Yields what stores a shard. A large tensor goes a block at a time, as when a checkpoint is restored."""
    info = shard.info
    yield SetResource(Resource(shard.key, shard.number, info))
    if info.size <= BLOCK_BYTES or not info.shape or not dtypes.is_numeric(dtypes.from_enum(info.dtype)):
        layout, payload = map(np.asarray, (await moment.read(shard, sources.PACK)).results)
        yield SetValue(shard.number, wire.unpack(layout.tobytes(), payload)[0])
        return
    head: tuple[np.ndarray, ...] = (np.array(info.shape, np.int64),)
    async for rows in moment.blocks_of(shard):
        yield SetValue(shard.number, Composite("filling", (*head, rows)), is_edits=not head)
        head = ()


def _chunks(buffers: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    if sum(map(len, buffers)) <= rpc.CHUNK_BYTES:
        yield b"".join(buffers)
        return
    for buffer in buffers:
        for start in range(0, len(buffer), rpc.CHUNK_BYTES):
            yield bytes(buffer[start : start + rpc.CHUNK_BYTES])
