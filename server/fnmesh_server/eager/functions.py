"""The functions that a client has registered, and what has been built from them and from single ops."""

import asyncio
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from fnmesh_graph import ops, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.components import segments
from fnmesh_graph.components.private_ops import public_name
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.library import Entry, Library
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import not_found
from fnmesh_protos.tf.eager_pb2 import Operation, RegisterFunctionOp
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.eager.cluster import Cluster
from fnmesh_server.eager.dataflow import Dataflow
from fnmesh_server.eager.executable import Executable
from fnmesh_server.planning import sources
from fnmesh_server.tasks import on_thread

T = TypeVar("T")
_OP_FUNCTION = "eager"


class Component(NamedTuple):
    flow: Dataflow
    segments: Mapping[str, Executable]


@dataclass
class _Function:
    entry: Entry
    callees: list[FunctionDef]  # those that came with it
    workers: set[str] = field(default_factory=set)  # on which it is registered
    built: "OrderedDict[Hashable, asyncio.Future[Any]]" = field(default_factory=OrderedDict)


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

    async def executable(self, operation: Operation) -> Executable:
        """Returns an op or a whole function, for the device that it asks for."""
        name, cluster = public_name(operation.name), self.cluster
        label = cluster.label(operation.device)
        is_op = signatures.is_op(name) and name not in ops.INTERNAL
        function = self._ops if is_op else self._find(name)
        attrs = operation.attrs if is_op or function.entry.definition.signature.attr else {}

        def build(library: Library) -> Executable:
            if is_op:
                library.entries[_OP_FUNCTION] = Entry(op_function(name, attrs))
            graph = _inlined(library, *((_OP_FUNCTION, {}) if is_op else (name, attrs)))
            return Executable(graph, cluster, label, function.entry.identity, is_function=not is_op)

        return await self._build(function, (label, Callee(name, attrs).key), build)

    async def component(self, operation: Operation) -> Component:
        function, cluster = self._find(operation.name), self.cluster
        label = cluster.label(operation.device)

        def build(library: Library) -> Component:
            segmented = segments.segment(function.entry.definition, function.callees)
            library.entries.update((made.signature.name, Entry(made)) for made in segmented.functions)
            names = (node.name for node in segmented.nodes if node.op == segments.SEGMENT)
            executables = {
                name: Executable(_inlined(library, name, {}), cluster, label, function.entry.identity, True)
                for name in names
            }
            return Component(Dataflow(segmented), executables)

        return await self._build(function, label, build)

    async def conversion(self, op: str, takes: DType, gives: DType, label: str) -> Executable:
        """Returns one of our own ops from one tensor to another."""
        node = Node(op, op, (Ref("value"),), (gives,), {"T": takes})
        graph = Graph((Arg("value", takes),), (node,), node.outputs)
        make = functools.partial(Executable, graph, self.cluster, label, self._ops.entry.identity, False)
        return await self._build(self._ops, (label, op, takes), lambda _: make())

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
            if len(built) > limits.MAX_GRAPHS:
                built.popitem(last=False)
        built.move_to_end(key)
        result: T = future.result() if future.done() else await asyncio.shield(future)
        return result

    def _forget(self, *functions: _Function) -> None:
        if used := [function for function in functions if function.built]:
            self._coordinator.forget_plans(Library({str(i): own.entry for i, own in enumerate(used)}))
        for function in used:
            function.built.clear()


def _inlined(library: Library, name: str, attrs: Mapping[str, AttrValue]) -> Graph:
    return sources.function(library, name, attrs).build(library)


def op_function(op: str, attrs: Mapping[str, AttrValue], name: str = _OP_FUNCTION) -> FunctionDef:
    """Returns a function that runs one op."""
    signature = signatures.signature(op)
    resolved = signatures.resolve_attrs(signature, attrs)
    function = FunctionDef(signature={"name": name, "control_output": [op]}, control_ret={op: op})
    node = function.node_def.add(name=op, op=op, attr=attrs)
    for position, dtype in enumerate(signatures.flat_dtypes(signature.input_arg, resolved)):
        node.input.append(f"input_{position}")
        function.signature.input_arg.add(name=node.input[-1], type=dtypes.to_enum(dtype))
    for arg in signature.output_arg:
        for index, dtype in enumerate(signatures.arg_dtypes(arg, resolved)):
            output = function.signature.output_arg.add(name=f"output_{len(function.ret)}")
            output.type, function.ret[output.name] = dtypes.to_enum(dtype), f"{op}:{arg.name}:{index}"
    return function
