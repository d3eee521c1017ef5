"""The functions that a client has registered, and what has been built from them and from single ops."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from grpc import StatusCode

from fnmesh_graph import ops, plugins, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.components import segments
from fnmesh_graph.components.client_ops import is_client_op
from fnmesh_graph.components.private_ops import public_name
from fnmesh_graph.definitions import callees as callees_of
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.prune import prune
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tf.eager_pb2 import Operation, RegisterFunctionOp
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.eager.alternation import Alternation
from fnmesh_server.eager.cluster import Cluster
from fnmesh_server.eager.dataflow import Dataflow
from fnmesh_server.eager.executable import Executable
from fnmesh_server.planning import sources
from fnmesh_server.tasks import on_thread

T = TypeVar("T")
Program: TypeAlias = Executable | Alternation
_OP_FUNCTION = "eager"


@dataclass
class _Function:
    entry: Entry
    callees: list[FunctionDef]  # those that came with it
    workers: set[str] = field(default_factory=set)  # on which it is registered
    built: "OrderedDict[Hashable, asyncio.Future[Any]]" = field(default_factory=OrderedDict)


class Component(NamedTuple):
    flow: Dataflow
    library: Library  # with its segments
    function: _Function
    label: str


class Functions:
    """One library serves all the tasks of a context. A function stays until every task has removed it."""

    def __init__(self, coordinator: Coordinator, cluster: Cluster) -> None:
        self.cluster = cluster
        self._coordinator = coordinator
        self._functions: dict[str, _Function] = {}
        self._ops = _Function(Entry(FunctionDef()), [])

    def set_cluster(self, cluster: Cluster) -> None:
        if cluster != self.cluster:
            self.cluster = cluster
            self._forget(self._ops, *self._functions.values())

    def register(self, worker: str, given: RegisterFunctionOp) -> None:
        name = given.function_def.signature.name
        known = self._functions.get(name)
        if known is None or known.entry.definition != given.function_def:
            self._forget(*filter(None, [known]))
            known = self._functions[name] = _Function(Entry(given.function_def), list(given.library.function))
        known.workers.add(worker)

    def remove(self, worker: str, name: str) -> None:
        if (known := self._functions.get(name)) is not None:
            known.workers.discard(worker)
            if not known.workers:
                self._forget(self._functions.pop(name))

    def leave(self, worker: str) -> None:
        self.set_cluster(self.cluster.without(worker))
        for name in list(self._functions):
            self.remove(worker, name)

    async def program(self, operation: Operation, on_client: tuple[int, ...]) -> Program:
        """Returns an op or a whole function. `on_client` are the inputs that only the client can use."""
        name, label = public_name(operation.name), self.cluster.label(operation.device)
        is_op = signatures.is_op(name) and name not in ops.INTERNAL
        function = self._ops if is_op else self._find(name)
        attrs = operation.attrs if is_op or function.entry.definition.signature.attr else {}
        make = self._maker(function, label)

        def build(library: Library) -> Program:
            if not is_op:
                return _program(library, Callee(name, attrs), on_client, make)
            library.entries[_OP_FUNCTION] = Entry(op_function(name, attrs))
            return _program(library, Callee(_OP_FUNCTION), on_client, make, is_op=True)

        return await self._build(function, (label, Callee(name, attrs).key, on_client), build)

    async def component(self, operation: Operation) -> Component:
        function, label = self._find(operation.name), self.cluster.label(operation.device)

        def build(library: Library) -> Component:
            segmented = segments.segment(function.entry.definition, function.callees)
            library.entries.update((made.signature.name, Entry(made)) for made in segmented.functions)
            return Component(Dataflow(segmented), library, function, label)

        return await self._build(function, label, build)

    async def segment(self, component: Component, name: str, on_client: tuple[int, ...]) -> Program:
        make = self._maker(component.function, component.label)

        def build(_: Library) -> Program:
            program = _program(component.library, Callee(name), on_client, make)
            return program.expect_steady_shapes() if isinstance(program, Executable) else program

        return await self._build(component.function, (component.label, name, on_client), build)

    def callees(self, function: FunctionDef) -> list[FunctionDef]:
        """Returns what a function calls, directly or not, with no device requests, for the client to run."""
        known = {callee.signature.name: callee for own in self._functions.values() for callee in own.callees}
        known |= {name: own.entry.definition for name, own in self._functions.items()}
        library = FunctionDefLibrary(function=_reachable(function, known.get)[1:])
        for node in (node for callee in library.function for node in callee.node_def):
            node.ClearField("device")
        return list(library.function)

    def _maker(self, function: _Function, label: str) -> Callable[[Graph], Executable]:
        cluster, owner, is_function = self.cluster, function.entry.identity, function is not self._ops
        return lambda graph: Executable(graph, cluster, label, owner, is_function)

    async def conversion(self, op: str, takes: DType, gives: DType, label: str) -> Executable:
        """Returns one of our own ops from one tensor to another."""
        node = Node(op, op, (Ref("value"),), (gives,), {"T": takes})
        graph = Graph((Arg("value", takes),), (node,), node.outputs)
        make = self._maker(self._ops, label)
        return await self._build(self._ops, (label, op, takes), lambda _: make(graph))

    def _find(self, name: str) -> _Function:
        if name not in self._functions:
            raise not_found(f"{name!r} is neither an op nor a function that the client has registered")
        return self._functions[name]

    async def _build(self, function: _Function, key: Hashable, build: Callable[[Library], T]) -> T:
        """Builds something once, on a thread. A failure is not kept, since a callee may come later."""
        built = function.built
        if (future := built.get(key)) is None or (future.done() and future.exception()):
            library = Library({name: known.entry for name, known in self._functions.items()})
            future = built[key] = on_thread(build, library)
            if function is self._ops and len(built) > limits.MAX_GRAPHS:
                built.popitem(last=False)
        built.move_to_end(key)
        result: T = future.result() if future.done() else await asyncio.shield(future)
        return result

    def _forget(self, *functions: _Function) -> None:
        if used := [function for function in functions if function.built]:
            self._coordinator.forget_plans(Library({str(i): own.entry for i, own in enumerate(used)}))
        for function in used:
            function.built.clear()


def _program(
    library: Library,
    callee: Callee,
    on_client: tuple[int, ...],
    make: Callable[[Graph], Executable],
    is_op: bool = False,
) -> Program:
    """Builds a function as one call of the core, unless it needs the client."""
    definitions = {name: entry.definition for name, entry in library.entries.items()}
    reached = _reachable(library.find(callee.name), definitions.get)
    needs_client = any(is_client_op(node.op) for function in reached for node in function.node_def)
    if not on_client and not (needs_client and is_op):
        try:
            graph = sources.function(library, callee.name, callee.attrs).build(library)
        except Error as error:
            if not needs_client or error.code is not StatusCode.UNIMPLEMENTED:
                raise
        else:
            # A pipeline that is made and used up within the function has become a loop.
            if not needs_client or not any(is_client_op(node.op) for node in graph.walk()):
                return make(graph)
    graph = prune(inline(callee, library.find))
    if max(on_client, default=-1) >= len(graph.args):
        raise invalid(f"the function takes only {len(graph.args)} inputs")
    return Alternation(graph, on_client, lambda part: make(plugins.apply(part)))


def _reachable(function: FunctionDef, find: Callable[[str], FunctionDef | None]) -> list[FunctionDef]:
    found, seen = [function], {function.signature.name}
    for caller in found:
        names = {name for node in caller.node_def for name in callees_of(node)} - seen
        seen |= names
        found += filter(None, map(find, sorted(names)))
    return found


def op_function(op: str, attrs: Mapping[str, AttrValue]) -> FunctionDef:
    """Returns a function that runs one op."""
    signature = signatures.signature(op)
    resolved = signatures.resolve_attrs(signature, attrs)
    function = FunctionDef(
        signature={"name": _OP_FUNCTION, "control_output": [op], "is_stateful": True}, control_ret={op: op}
    )
    node = function.node_def.add(name=op, op=op, attr=attrs)
    for position, dtype in enumerate(signatures.flat_dtypes(signature.input_arg, resolved)):
        node.input.append(f"input_{position}")
        function.signature.input_arg.add(name=node.input[-1], type=dtypes.to_enum(dtype))
    for arg in signature.output_arg:
        for index, dtype in enumerate(signatures.arg_dtypes(arg, resolved)):
            output = function.signature.output_arg.add(name=f"output_{len(function.ret)}")
            output.type, function.ret[output.name] = dtypes.to_enum(dtype), f"{op}:{arg.name}:{index}"
    return function
