"""Finds what a call needs before it can be dispatched: its program, its variables, and its plan."""

import asyncio
import itertools
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from fnmesh_graph.passes.place import Home
from fnmesh_graph.passes.remote import KEPT_RESULT
from fnmesh_graph.passes.resources import Named, Resource
from fnmesh_graph.passes.shards import Layout
from fnmesh_server.calls import Call
from fnmesh_server.catalog import Catalog, Variable, shard_name
from fnmesh_server.cluster import Cluster
from fnmesh_server.planner import Plan, Planner, Program
from fnmesh_server.scheduler import Claims


class Preparer:
    def __init__(self, catalog: Catalog, cluster: Cluster, planner: Planner) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._planner = planner
        self._last_plans: WeakKeyDictionary[Program, tuple[object, asyncio.Future[Plan]]] = (
            WeakKeyDictionary()
        )
        # The variables of a model that only reads. They stay in the catalog until its last call has ended.
        self._constants: WeakKeyDictionary[Program, list[Variable]] = WeakKeyDictionary()

    def hold_arguments(self, call: Call) -> None:
        for handle in call.handles.values():
            self._hold(call, handle.name)

    def let_go(self, call: Call) -> None:
        for variable in call.held.values():
            self._catalog.let_go(variable)
        call.let_go()

    def program(self, call: Call) -> "asyncio.Future[Program]":
        aliases: tuple[tuple[int, int], ...] = ()
        names = {position: handle.name for position, handle in call.handles.items()}
        if len(set(names.values())) < len(names):
            first = {name: position for position, name in reversed(names.items())}
            aliases = tuple((i, first[name]) for i, name in names.items() if first[name] != i)
        return self._planner.program(call.source(), aliases)

    def claim(self, call: Call, program: Program, explaining: bool = False) -> Claims:
        """Fits the call to its program, and says which variables it will read and write."""
        call.tensors = call.fit(program, explaining)
        call.claimed = program
        call.variables = self._constants.get(program) or [
            self._hold(call, call.name_of(resource.key)) for resource in program.resources
        ]
        if not call.takes_locks:
            return {}
        if call.function is not None and call.function.reads_constants:
            # Nothing writes them, so one lock for all serves, which only keeps them from being moved.
            if call.held and all(variable.info for variable in call.variables):
                self._constants[program] = call.variables
            return {call.scope: False}
        claims: dict[Hashable, bool] = {call.held[handle.name]: False for handle in call.handles.values()}
        if call.moves_variables:
            claims[call.namespace] = True
        for variable, resource in zip(call.variables, program.resources):
            locked = variable if variable in claims else call.held.get(variable.locked_name, variable)
            claims[locked] = claims.get(locked) or resource.written
        return claims

    def plan(self, call: Call, program: Program) -> "asyncio.Future[Plan]":
        """Calls repeat, so each program's last answer is kept for as long as nothing moves."""
        situation = (self._catalog.version, self._cluster.topology, call.strict, call.variables)
        if (last := self._last_plans.get(program)) is not None and last[0] == situation:
            call.parts = call.variables
            return last[1]
        planning = self._plan(call, program)
        is_settled = all(variable.info and not variable.info.lost for variable in call.variables)
        if is_settled and call.parts == call.variables and planning.done() and not planning.exception():
            self._last_plans[program] = situation, planning
        call.check_not_lost()
        return planning

    def _plan(self, call: Call, program: Program) -> "asyncio.Future[Plan]":
        cluster = self._cluster
        cluster.check_not_empty()
        call.parts, homes, layouts = [], [], {}
        for position, (variable, resource) in enumerate(zip(call.variables, program.resources)):
            if (info := call.as_sharded(variable)) is None:
                call.parts.append(variable)
                homes.append(self._home(call, variable, resource))
                continue
            shards = [self._hold(call, shard_name(variable.name, i)) for i in range(len(info.shards))]
            call.parts += shards
            homes += [self._home(call, shard, resource) for shard in shards]
            bounds = (0, *itertools.accumulate(shard.rows for shard in info.shards))
            own = tuple(home.device for home in homes[-len(shards) :])
            layouts[position] = Layout((bounds[-1], *info.shape[1:]), bounds, own)
        return self._planner.plan(program, homes, layouts, cluster.topology, call.strict)

    def _hold(self, call: Call, name: str) -> Variable:
        if (variable := call.held.get(name)) is None:
            variable = call.held[name] = self._catalog.hold(call.scope or call.namespace, name)
        return variable

    def _home(self, call: Call, variable: Variable, resource: Resource) -> Home:
        if variable.info is not None and not variable.info.lost:
            return Home(variable.info.device, variable.info.size)
        if isinstance(resource.key, Named) and resource.key.name.startswith(KEPT_RESULT):
            return Home("")
        return Home(self._cluster.matching(call.new_home(variable, resource.device))[0])
