"""Takes a call through planning: from its operation to a graph, a program, a binding and a plan."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.link_pb2 import Message
from fnmesh_server.planning.cache import Build, PlanCache
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.resources import ResourceKind
from fnmesh_server.transactions import arguments, binding, invocations, operations
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.binding import Binder, Binding, Location
from fnmesh_server.transactions.calls import Call
from fnmesh_server.transactions.invocations import Invocation
from fnmesh_server.transactions.locks import Claims
from fnmesh_server.transactions.operations import Goal


class CallPlanner:
    """Fills in the planning fields of a call. It can go on from wherever it had to wait for a build."""

    def __init__(self, catalog: Catalog, membership: Membership, plans: PlanCache) -> None:
        self._catalog = catalog
        self._membership = membership
        self._plans = plans
        self._capacity = Capacity(catalog, membership)
        self._binder = Binder(catalog, membership, plans)

    def start(self, call: Call) -> Claims:
        """Plans a new call as far as the cache allows, and returns the locks to queue it for."""
        operation = call.request.operation
        if isinstance(operation, operations.GraphCall):
            invocation = self._lower(call, invocations.of_graph_call(operation))
            if self._membership.kernels:
                self._bind(call, invocation)
            claims = (
                call.binding.claims
                if call.binding
                else self._binder.widest_claims(invocation, call.references)
            )
            return claims if locks_its_binding(call) else {}
        if isinstance(operation, operations.VariableCall):
            return operations.variable_claims(operation) if call.request.goal is Goal.RUN else {}
        return operation.claims if isinstance(operation, operations.Reserve) else {}

    def bind(self, call: Call) -> Build[Any] | None:
        """Binds a call that holds its locks, or returns the build that it must wait for first."""
        if (invocation := call.invocation) is None:
            operation = call.request.operation
            assert isinstance(operation, operations.VariableCall)
            invocation = self._lower(
                call, invocations.of_variable_call(operation, self._catalog, self._capacity)
            )
        if call.request.goal is not Goal.PROGRAM:
            self._binder.check(invocation, None)  # so that a missing variable is refused without the wait
        return self._bind(call, invocation)

    def locate(self, call: Call) -> Location:
        assert call.invocation is not None and call.program is not None and call.binding is not None
        parallelism = call.invocation.source.parallelism
        rows = parallelism.rows(call.tensors) if parallelism else 0
        return self._binder.locate(
            call.request.operation, call.invocation, call.program, call.binding, rows, call.gradient_worker
        )

    def locate_if_ready(self, call: Call) -> Location | None:
        """Locates a step ahead of its turn. If that fails, its turn will give the error."""
        try:
            return self.locate(call)
        except Error:
            return None

    def uninstall_unused(self, calls: Collection[Call]) -> Iterator[Send]:
        """Has the workers forget the plans that neither the cache nor any of the calls in progress holds."""
        in_use = {plan.id for plan in self._plans.plans()}
        for program in {call.program for call in calls if call.program is not None}:
            in_use.update(plan.id for plan in program.plans())
        in_use.update(call.attempt.plan.id for call in calls if call.attempt is not None)
        for worker in self._membership.connected():
            yield from (Send(worker.name, Message(forget=plan)) for plan in worker.plans - in_use)
            worker.plans &= in_use

    def _lower(self, call: Call, invocation: Invocation) -> Invocation:
        call.invocation, call.references = invocation, binding.references_of(invocation)
        call.graph = self._plans.graph(invocation.source)
        return invocation

    def _bind(self, call: Call, invocation: Invocation) -> Build[Any] | None:
        assert call.graph is not None
        if call.graph.result is None:
            return call.graph
        if call.program is None:
            aliases = binding.aliases_among(call.references)
            call.program = self._plans.program(call.graph, invocation.source, aliases)
        if (program := call.program.result) is None:
            return call.program
        if not invocation.needs_check:
            call.tensors = [x for x in invocation.arguments if isinstance(x, np.ndarray | Staged)]
        else:
            explaining = call.request.goal is not Goal.RUN
            call.tensors = arguments.fit(invocation.arguments, program.args, explaining=explaining)
        bound = self._binder.bind(invocation, call.references, program)
        if bound.writes_state and not call.request.may_write:
            raise _may_not_write(call, bound)
        call.binding = bound
        return None


def _may_not_write(call: Call, bound: Binding) -> Error:
    uses = zip(bound.keys, call.built_program.resources)
    name = next(key.name for key, use in uses if use.written and key.kind is ResourceKind.VARIABLE)
    return Error(
        StatusCode.PERMISSION_DENIED,
        f"the token {call.request.key.owner!r} may only call what writes nothing, and this writes {name!r}; "
        "ask the mesh's operator for one with the role write",
    )


def locks_its_binding(call: Call) -> bool:
    """Returns whether a call's locks are those of its binding.

    A variable call knows its own from the start.
    """
    operation = call.request.operation
    is_graph_call = isinstance(
        operation, operations.CallFunction | operations.CallSignature | operations.FillScope
    )
    return is_graph_call and call.request.goal >= Goal.PREPARE
