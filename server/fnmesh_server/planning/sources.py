"""The graphs that a call can run: a function from a library, or one op on each shard of a variable."""

import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import block_ops, ops, plugins
from fnmesh_graph.attrs import Callee
from fnmesh_graph.graph import Arg, Graph, Node, Origin, Ref
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.passes import remote
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.packed import unpack_args
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.replicate import replicate
from fnmesh_graph.rewrites.datasets.lowering import lower_datasets
from fnmesh_graph.rewrites.gate_order import mark_gate_order
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary
from fnmesh_server.planning import gradients, parallelism
from fnmesh_server.planning.parallelism import Parallelism
from fnmesh_server.state.model import Model, ModelSignature
from fnmesh_server.state.weights import Writers

_INDEX, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)
_DESTRUCTION: dict[str, object] = {"ignore_lookup_error": True}
_PARALLEL_ATTRS = {
    ops.PARALLEL_DEVICES: "list(string)",
    ops.PACKED_ARGS: "list(int)",
    ops.PACKED_HOMES: "list(string)",
}
_ATTRS_OF_CALLS = _PARALLEL_ATTRS | parallelism.ATTRS | {ops.OPEN_SIZES: "bool"}


class GraphSource(NamedTuple):
    """Says how to build the graph of a call, and under which keys to cache it."""

    name: str  # of the function; empty for the coordinator's own graphs
    owner: Hashable  # identifies the function
    variant: Hashable  # identifies its attributes
    build: Callable[[Library], Graph]  # takes a copy of `library`, and may run on any thread
    library: Library = Library()
    is_registered: bool = False
    adapt: Callable[[Graph], Graph] = lambda graph: graph  # changes the graph for one way of calling it
    adapter: Hashable = None  # identifies that change
    writers: Writers | None = None  # those of the model, if it is a signature of one
    reads_constants: bool = False  # whether nothing can write to its resources
    packs: Container[str] = ()  # the names of those resources that its engine may keep a copy of
    parallelism: Parallelism | None = None
    has_open_sizes: bool = False  # whatever its function declares

    @property
    def is_model(self) -> bool:
        return self.writers is not None


def function(library: Library, name: str, given: Mapping[str, AttrValue]) -> GraphSource:
    attrs = {key: given[key] for key in given if key not in _ATTRS_OF_CALLS} if given else {}
    variant = tuple([(key, attrs[key].SerializeToString(deterministic=True)) for key in sorted(attrs)])
    # The attributes are parsed from their bytes, as a part of a request would keep all of it alive.
    build = functools.partial(_build, name, variant)
    source = GraphSource(name, library.entry(name).identity, variant, build, library, is_registered=True)
    if len(attrs) == len(given):
        return source
    if any(key in given for key in _PARALLEL_ATTRS):
        source = _with_components(source, given)
    elif any(key in given for key in parallelism.ATTRS):
        wanted = parallelism.from_attrs(given)
        source = source._replace(parallelism=wanted, adapter=wanted)
    if ops.OPEN_SIZES in given and attr_values.decode(given[ops.OPEN_SIZES], "bool"):
        source = source._replace(has_open_sizes=True, adapter=(source.adapter, ops.OPEN_SIZES))
    return source


def definition(body: FunctionDef, attrs: Mapping[str, AttrValue]) -> GraphSource:
    """Returns the source of a function that comes with its call. Equal ones share their plans."""
    encoded, name = body.SerializeToString(deterministic=True), body.signature.name
    library = Library({name: Entry(FunctionDef.FromString(encoded), identity=encoded)})
    return function(library, name, attrs)._replace(is_registered=False)


def signature(model: Model, called: ModelSignature, outputs: Sequence[str] = ()) -> GraphSource:
    """Returns the source of a signature, or of the part of it that some of its outputs need."""
    source = function(model.library, called.function, {})
    source = source._replace(reads_constants=model.only_reads, writers=model.writers)
    if len(outputs) in (0, len(called.outputs)):
        return source._replace(packs=called.packs)
    # A part packs no weights, or each choice of outputs would cost another copy of them.
    kept = tuple(map(called.outputs.index, outputs))
    return _adapted(source, kept, lambda graph: replace(graph, results=tuple(graph.results[i] for i in kept)))


def with_remote_tensors(source: GraphSource, positions: tuple[int, ...], keep: bool) -> GraphSource:
    """Adapts a graph whose arguments at `positions` are on the workers. With `keep`, results stay there."""

    def adapt(graph: Graph) -> Graph:
        graph = remote.read_args(graph, positions)
        return remote.keep_results(graph) if keep else graph

    if positions and source.parallelism and source.parallelism.batch_axes:
        raise invalid("a remote tensor cannot be an argument of a step that has replicas; read it first")
    return _adapted(source, (positions, keep), adapt)


def _with_components(source: GraphSource, attrs: Mapping[str, AttrValue]) -> GraphSource:
    """Adapts a graph to run on each component of a parallel device, or once with packed variables."""
    components, packed, homes = (
        attr_values.decode(attrs.get(key, AttrValue()), kind) for key, kind in _PARALLEL_ATTRS.items()
    )
    if ops.PARALLEL_DEVICES in attrs:
        return _adapted(source, (components, packed), lambda graph: replicate(graph, components, set(packed)))
    if len(homes) != len(packed):
        raise invalid(f"{ops.PACKED_HOMES} must have an entry for each of {ops.PACKED_ARGS}")
    by_position = {position: text.split(",") for position, text in zip(packed, homes)}
    return _adapted(source, (packed, homes), lambda graph: unpack_args(graph, by_position))


def _adapted(source: GraphSource, key: Hashable, adapt: Callable[[Graph], Graph]) -> GraphSource:
    return source._replace(adapter=(source.adapter, key), adapt=lambda graph: adapt(source.adapt(graph)))


def _build(name: str, attrs: Sequence[tuple[str, bytes]], library: Library) -> Graph:
    @functools.cache
    def lookup(name: str) -> FunctionDef:
        return gradients.expand(library.find(name), library.find, library)

    callee = Callee(name, {key: AttrValue.FromString(encoded) for key, encoded in attrs})
    return plugins.apply(mark_gate_order(lower_datasets(prune(inline(callee, lookup)), lookup)))


def initialize(initializer: FunctionDefLibrary, dtype: DType, shape: tuple[int, ...]) -> GraphSource:
    """Returns a graph that gives a variable what the last function of a library returns."""
    name = initializer.function[-1].signature.name

    def build(library: Library) -> Graph:
        graph = _build(name, (), library)
        if graph.args or [graph.dtypes()[ref] for ref in graph.results] != [dtype]:
            raise invalid(
                f"the initializer {name!r} must take nothing, and give one {dtypes.name(dtype)} tensor"
            )
        if any(RESOURCE in node.dtypes for node in graph.walk()):
            raise invalid(f"the initializer {name!r} uses a variable or a table; assign the value in a call")
        attrs, origin = {"T": dtype, "shape": shape}, Origin(name)
        value = Node("new:value", "EnsureShape", graph.results, (dtype,), attrs, origin=origin)
        inputs = Ref("variable"), *value.outputs
        store = Node("new:assign", "AssignVariableOp", inputs, (), _assignment(dtype), origin=origin)
        effects = *graph.effects, store.name
        return Graph((Arg("variable", RESOURCE),), (*graph.nodes, value, store), (), effects)

    library = Library({item.signature.name: Entry(item) for item in initializer.function})
    return GraphSource("", initializer.SerializeToString(deterministic=True), (dtype, shape), build, library)


@functools.lru_cache(256)
def read(dtype: DType, shards: int = 1) -> GraphSource:
    return _on_each_shard("ReadVariableOp", {"dtype": dtype}, shards, gives=(dtype,))


@functools.lru_cache(256)
def assign(dtype: DType, shards: int = 1) -> GraphSource:
    return _on_each_shard("AssignVariableOp", _assignment(dtype), shards, takes={"value": dtype})


@functools.lru_cache(256)
def destroy(shards: int) -> GraphSource:
    return _on_each_shard("DestroyResourceOp", _DESTRUCTION, shards)


@functools.lru_cache(16)
def pin(count: int) -> GraphSource:
    """Returns a graph that takes `count` pairs of a new resource and the one whose state it is to keep."""
    return _on_each_shard(ops.PIN, {}, count, takes={"source": RESOURCE})


@functools.cache
def fill_rows(dtype: DType) -> GraphSource:
    takes = {"shape": _INDEX, "start": _INDEX, "block": dtype}
    return _on_each_shard(block_ops.FILL_ROWS, {"dtype": dtype}, 1, takes)


@functools.cache
def read_rows(dtype: DType) -> GraphSource:
    return _on_each_shard(
        block_ops.READ_ROWS, {"dtype": dtype}, 1, {"start": _INDEX, "stop": _INDEX}, (dtype,)
    )


def _on_each_shard(
    op: str,
    attrs: dict[str, object],
    shards: int,
    takes: Mapping[str, DType] | None = None,
    gives: tuple[DType, ...] = (),
) -> GraphSource:
    """Returns a graph that takes each shard in turn, followed by the op's other inputs for that shard."""
    args: list[Arg] = []
    nodes = []
    for index in range(shards):
        suffix = f"/{index}" if index else ""
        own = [Arg(name + suffix, dtype) for name, dtype in {"variable": RESOURCE, **(takes or {})}.items()]
        nodes.append(Node(op + suffix, op, tuple(Ref(arg.name) for arg in own), gives, attrs))
        args += own
    return _fixed(op, (attrs.get("dtype"), shards), args, nodes)


def _assignment(dtype: DType) -> dict[str, object]:
    return {"dtype": dtype, "validate_shape": True}


def _fixed(owner: str, variant: Hashable, args: Sequence[Arg], nodes: Sequence[Node]) -> GraphSource:
    results = tuple(ref for node in nodes for ref in node.outputs)
    graph = Graph(tuple(args), tuple(nodes), results, tuple(node.name for node in nodes))
    return GraphSource("", owner, variant, lambda _: graph)


_ENDS = [Arg("variable", RESOURCE), Arg("destination", RESOURCE)]
_ADOPT = Node("adopt", ops.ADOPT, (Ref("destination"), Ref("variable")))
# Each takes a resource and its destination, and gives the value of the one to the other.
COPY = _fixed(ops.ADOPT, "copy", _ENDS, [_ADOPT])
MOVE = _fixed(
    ops.ADOPT,
    "move",
    _ENDS,
    [_ADOPT, Node("leave", "DestroyResourceOp", (Ref("variable"),), (), _DESTRUCTION)],
)
# Takes a resource, and gives the description and the bytes of its value.
PACK = _on_each_shard(block_ops.PACK_STATE, {}, 1, gives=(_BYTE, _BYTE))
# Takes the bytes of a Measure message, and gives those of a Measurement.
MEASURE = _fixed(
    ops.MEASURE, None, [Arg("request", _BYTE)], [Node("measure", ops.MEASURE, (Ref("request"),), (_BYTE,))]
)
