"""Finds what a call needs before it can be dispatched: its program, its variables, and its plan."""

import asyncio

from fnmesh_graph import devices
from fnmesh_graph.passes.place import Home
from fnmesh_graph.passes.remote import KEPT_RESULT
from fnmesh_graph.passes.resources import Named, Resource
from fnmesh_protos.errors import unavailable
from fnmesh_server import arguments
from fnmesh_server.calls import Call
from fnmesh_server.catalog import Catalog, Variable
from fnmesh_server.cluster import Cluster
from fnmesh_server.planner import Plan, Planner, Program
from fnmesh_server.scheduler import Claims

_NO_LIMIT = 1 << 62


class Preparer:
    def __init__(self, catalog: Catalog, cluster: Cluster, planner: Planner) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._planner = planner

    def hold_arguments(self, call: Call) -> None:
        for handle in call.handles.values():
            self._hold(call, handle.name)

    def let_go(self, call: Call) -> None:
        for variable in call.held.values():
            self._catalog.let_go(variable)
        call.let_go()

    def program(self, call: Call) -> "asyncio.Future[Program]":
        first: dict[str, int] = {}
        for position, handle in call.handles.items():
            first.setdefault(handle.name, position)
        aliases = tuple(
            (i, first[handle.name]) for i, handle in call.handles.items() if first[handle.name] != i
        )
        return self._planner.program(call.source(), aliases)

    def claim(self, call: Call, program: Program, explaining: bool = False) -> Claims:
        """Fits the call to its program, and says which variables it will read and write."""
        call.tensors = arguments.fit(call.arguments, program.args, explaining=explaining)
        call.claimed = program
        call.variables = [self._hold(call, call.name_of(resource.key)) for resource in program.resources]
        claims = dict.fromkeys(call.held.values(), False)
        for variable, resource in zip(call.variables, program.resources):
            claims[variable] |= resource.written
        return claims if call.takes_locks else {}

    def plan(self, call: Call, program: Program) -> "asyncio.Future[Plan]":
        cluster = self._cluster
        if not cluster.devices:
            raise unavailable("the mesh has no workers; start one with `fnmesh worker --join`")
        homes = [
            self._home(call, variable, resource)
            for variable, resource in zip(call.variables, program.resources)
        ]
        return self._planner.plan(program, homes, cluster.devices, cluster.layout, call.strict)

    def room(self, device: str) -> int:
        """The bytes that a device's worker can still take. One that may never come back has none."""
        worker = self._cluster.workers[devices.worker_of(device)]
        if not worker.alive and worker.launch is None:
            return -1
        return (worker.memory_limit or _NO_LIMIT) - self._catalog.bytes_held[worker.name]

    def _hold(self, call: Call, name: str) -> Variable:
        if name not in call.held:
            call.held[name] = self._catalog.hold(call.scope or call.namespace, name)
        return call.held[name]

    def _home(self, call: Call, variable: Variable, resource: Resource) -> Home:
        if variable.info is not None and not variable.info.lost:
            return Home(variable.info.device, variable.info.size)
        if isinstance(resource.key, Named) and resource.key.name.startswith(KEPT_RESULT):
            return Home("")
        request, roomiest = call.new_home(resource.device)
        allowed = devices.matching(request, self._cluster.devices)
        return Home(max(allowed, key=self.room) if roomiest else allowed[0])
