"""The things that a call can run: a function from a library, or one operation on a variable."""

import functools
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import ops, plugins
from fnmesh_graph.attrs import Callee
from fnmesh_graph.graph import Arg, Graph, Node, Origin, Ref
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.passes import remote
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.packed import unpack_args
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.replicate import replicate
from fnmesh_graph.passes.resources import Named, Passed
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary
from fnmesh_server import gradients
from fnmesh_server.planner import Source

_VARIABLE = Ref("variable")
_DESTRUCTION: dict[str, object] = {"ignore_lookup_error": True}
_PARALLEL_ATTRS = {
    ops.PARALLEL_DEVICES: "list(string)",
    ops.PACKED_ARGS: "list(int)",
    ops.PACKED_HOMES: "list(string)",
}


def function(library: Library, name: str, given: Mapping[str, AttrValue]) -> Source:
    attrs = {key: given[key] for key in given if key not in _PARALLEL_ATTRS} if given else {}

    def capture() -> Callable[[], Graph]:
        # A copy, so that a callee that is removed now does not fail the call.
        return functools.partial(_build, Library(dict(library.entries)), Callee(name, attrs))

    variant = tuple([(key, attrs[key].SerializeToString(deterministic=True)) for key in sorted(attrs)])
    source = Source(name, library.entry(name).identity, variant, capture)
    return source if len(attrs) == len(given) else _with_components(source, given)


def _with_components(source: Source, attrs: Mapping[str, AttrValue]) -> Source:
    """A call that runs on each component of a parallel device, or that runs once with packed variables."""
    components, packed, homes = (
        attr_values.decode(attrs.get(key, AttrValue()), kind) for key, kind in _PARALLEL_ATTRS.items()
    )
    if ops.PARALLEL_DEVICES in attrs:
        return adapted(source, (components, packed), lambda graph: replicate(graph, components, set(packed)))
    if len(homes) != len(packed):
        raise invalid(f"{ops.PACKED_HOMES} must have an entry for each of {ops.PACKED_ARGS}")
    by_position = {position: text.split(",") for position, text in zip(packed, homes)}
    return adapted(source, (packed, homes), lambda graph: unpack_args(graph, by_position))


def adapted(source: Source, key: Hashable, adapt: Callable[[Graph], Graph]) -> Source:
    """The source with a further change to its graph. Equal keys must mean equal changes."""
    return source._replace(adapter=(source.adapter, key), adapt=lambda graph: adapt(source.adapt(graph)))


def definition(body: FunctionDef, attrs: Mapping[str, AttrValue]) -> Source:
    """A function that comes with its call. Equal ones share their plans."""
    library = Library({body.signature.name: Entry(body, identity=body.SerializeToString(deterministic=True))})
    return function(library, body.signature.name, attrs)


def _build(library: Library, callee: Callee) -> Graph:
    @functools.cache
    def lookup(name: str) -> FunctionDef:
        return gradients.expand(library.find(name), library.find, library)

    return plugins.apply(prune(inline(callee, lookup)))


def with_remote_tensors(source: Source, positions: tuple[int, ...], keep: bool) -> Source:
    """The arguments at `positions` are on the workers, and with `keep` the results stay there."""

    def adapt(graph: Graph) -> Graph:
        graph = remote.read_args(graph, positions)
        return remote.keep_results(graph) if keep else graph

    return adapted(source, (positions, keep), adapt)


def initialize(initializer: FunctionDefLibrary, dtype: DType, shape: tuple[int, ...]) -> Source:
    """Gives a variable what the last function of a library returns."""
    library = Library({item.signature.name: Entry(item) for item in initializer.function})
    name = initializer.function[-1].signature.name

    def build() -> Graph:
        graph = _build(library, Callee(name))
        if graph.args or [graph.dtypes()[ref] for ref in graph.results] != [dtype]:
            raise invalid(
                f"the initializer {name!r} must take nothing, and give one {dtypes.name(dtype)} tensor"
            )
        if any(RESOURCE in node.dtypes for node in graph.walk()):
            raise invalid(f"the initializer {name!r} uses a variable or a table; assign the value in a call")
        origin = Origin(name)
        value = Node(
            "new:value", "EnsureShape", graph.results, (dtype,), {"T": dtype, "shape": shape}, origin=origin
        )
        store = Node(
            "new:assign",
            "AssignVariableOp",
            (_VARIABLE, *value.outputs),
            (),
            _assignment(dtype),
            origin=origin,
        )
        return Graph(
            (Arg(_VARIABLE.name, RESOURCE),), (*graph.nodes, value, store), (), (*graph.effects, store.name)
        )

    return Source("", initializer.SerializeToString(deterministic=True), (dtype, shape), lambda: build)


def shard_index(key: Passed | Named) -> int:
    """Which shard of its variable a resource of `read`, `assign` or `destroy` is."""
    return int(key.name) if isinstance(key, Named) else 0


def _on_each_shard(
    op: str,
    attrs: dict[str, object],
    shards: int,
    takes: DType | None = None,
    gives: DType | None = None,
    holds: DType | None = None,
) -> Source:
    """It takes the variable, and then any value for each shard."""
    args, handles, nodes = [Arg(_VARIABLE.name, RESOURCE, holds=holds)], [], []
    for index in range(shards):
        inputs = [_VARIABLE]
        if index:
            handles.append(_handle(str(index)))
            inputs = [*handles[-1].outputs]
        if takes is not None:
            args.append(Arg(f"value/{index}" if index else "value", takes))
            inputs.append(Ref(args[-1].name))
        name = f"{op}/{index}" if index else op
        nodes.append(Node(name, op, tuple(inputs), () if gives is None else (gives,), attrs))
    results = tuple(ref for node in nodes for ref in node.outputs)
    graph = Graph(tuple(args), (*handles, *nodes), results, tuple(node.name for node in nodes))
    return _fixed(op, (takes, gives, holds is None, shards), graph)


def _handle(name: str) -> Node:
    return Node(f"handle/{name}", ops.VARIABLE_HANDLE, (), (RESOURCE,), {"shared_name": name})


def _assignment(dtype: DType) -> dict[str, object]:
    return {"dtype": dtype, "validate_shape": True}


def _fixed(owner: str, variant: Hashable, graph: Graph) -> Source:
    return Source("", owner, variant, lambda: lambda: graph)


@functools.lru_cache(256)
def read(dtype: DType, is_tensor: bool = False, shards: int = 1) -> Source:
    """Reads a variable, or a result that was left on a worker."""
    holds = dtype if is_tensor else None
    return _on_each_shard("ReadVariableOp", {"dtype": dtype}, shards, gives=dtype, holds=holds)


@functools.lru_cache(256)
def assign(dtype: DType, shards: int = 1) -> Source:
    return _on_each_shard("AssignVariableOp", _assignment(dtype), shards, takes=dtype)


@functools.lru_cache(256)
def destroy(shards: int) -> Source:
    return _on_each_shard("DestroyResourceOp", _DESTRUCTION, shards)


def _move() -> Source:
    arrival = _handle("arrival")
    adopt = Node("adopt", ops.ADOPT, (*arrival.outputs, _VARIABLE))
    leave = Node("leave", "DestroyResourceOp", (_VARIABLE,), (), _DESTRUCTION)
    graph = Graph((Arg(_VARIABLE.name, RESOURCE),), (arrival, adopt, leave), (), (adopt.name, leave.name))
    return _fixed(ops.ADOPT, None, graph)


def _measure() -> Source:
    node = Node("measure", ops.MEASURE, (Ref("request"),), (np.dtype(np.uint8),))
    return _fixed(ops.MEASURE, None, Graph((Arg("request", np.dtype(np.uint8)),), (node,), node.outputs))


MOVE, MEASURE = _move(), _measure()
