"""Registers, derives and removes functions. The changes to one namespace's library are made one at a time."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from google.protobuf.message import Message

from fnmesh_graph.building import function_debug_info, split_debug_info
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.rewrites.datasets import lowering as datasets
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server.coordinator import Coordinator, Transaction
from fnmesh_server.planning import gradients
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetFunction
from fnmesh_server.state.membership import Membership


class _LibraryLock(NamedTuple):
    namespace: str


class FunctionRegistry:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, membership: Membership) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._kernels = membership.fixed_attrs
        self._removals: dict[object, asyncio.Event] = {}

    async def register(self, transaction: Transaction, namespace: str, request: pb.RegisterRequest) -> None:
        def add(library: Library) -> tuple[Mapping[str, Entry], Message]:
            stacks = split_debug_info(request.debug_info)
            for name in (main.signature.name for main in request.library.function[-1:]):
                stacks.setdefault(name, function_debug_info(request.debug_info, name))
            changed = library.adding(request.library, self._kernels, stacks)
            for error in datasets.refusals(
                request.library.function,
                lambda name: changed[name].definition if name in changed else library.find(name),
            ):
                raise error
            return changed, pb.RegisterResponse()

        await self._change(transaction, namespace, add)

    async def differentiate(
        self, transaction: Transaction, namespace: str, request: pb.DifferentiateRequest
    ) -> None:
        def derive(library: Library) -> tuple[Mapping[str, Entry], Message]:
            derived = gradients.derive(library, request)
            changed = library.adding(derived, self._kernels)
            main = changed[derived.function[-1].signature.name]
            return changed, pb.FunctionInfo(signature=main.definition.signature, registrations=main.count)

        await self._change(transaction, namespace, derive)

    async def remove(
        self, transaction: Transaction, namespace: str, request: pb.RemoveFunctionRequest
    ) -> None:
        response = pb.RemoveFunctionResponse()
        await self._change(transaction, namespace, lambda library: (library.removing(request.name), response))

    def removal(self, entry: Entry) -> asyncio.Event:
        """Returns an event that is set when the function's last registration is removed."""
        return self._removals.setdefault(entry.identity, asyncio.Event())

    async def _change(
        self,
        transaction: Transaction,
        namespace: str,
        work_out: Callable[[Library], tuple[Mapping[str, Entry], Message]],
    ) -> None:
        async with self._coordinator.reserve({_LibraryLock(namespace): True}):  # exclusively
            changed, response = await asyncio.to_thread(work_out, self._catalog.namespace(namespace).library)
            # A first call needs these at once, and must not hold up the event loop to find them.
            await asyncio.to_thread(lambda: [entry.mentions for entry in changed.values() if entry.count])
            await transaction.commit([SetFunction(namespace, *item) for item in changed.items()], response)
        for entry in changed.values():
            if not entry.count:
                self._removals.pop(entry.identity, asyncio.Event()).set()
