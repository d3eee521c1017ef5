"""The things that a call can run: a function from a library, or one operation on a variable."""

import functools
from collections.abc import Callable, Hashable, Mapping

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import ops, plugins
from fnmesh_graph.attrs import Callee
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.passes import remote
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.packed import unpack_args
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.replicate import replicate
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef
from fnmesh_server import gradients
from fnmesh_server.planner import Source

_PARALLEL_ATTRS = {
    ops.PARALLEL_DEVICES: "list(string)",
    ops.PACKED_ARGS: "list(int)",
    ops.PACKED_HOMES: "list(string)",
}


def function(library: Library, name: str, given: Mapping[str, AttrValue]) -> Source:
    attrs = {key: value for key, value in given.items() if key not in _PARALLEL_ATTRS}

    def capture() -> Callable[[], Graph]:
        # A copy, so that a callee that is removed now does not fail the call.
        return functools.partial(_build, Library(dict(library.entries)), Callee(name, attrs))

    variant = tuple(
        sorted((key, value.SerializeToString(deterministic=True)) for key, value in attrs.items())
    )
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


def _one_op(
    op: str,
    attrs: dict[str, object],
    takes: DType | None = None,
    gives: DType | None = None,
    holds: DType | None = None,
) -> Source:
    args = (Arg("variable", RESOURCE, holds=holds), *([] if takes is None else [Arg("value", takes)]))
    node = Node(op, op, tuple(Ref(arg.name) for arg in args), () if gives is None else (gives,), attrs)
    graph = Graph(args, (node,), node.outputs, (node.name,))
    return Source("", op, (takes, gives, holds is None), lambda: lambda: graph)


@functools.cache
def read(dtype: DType, is_tensor: bool = False) -> Source:
    """Reads a variable, or a result that was left on a worker."""
    return _one_op("ReadVariableOp", {"dtype": dtype}, gives=dtype, holds=dtype if is_tensor else None)


@functools.cache
def assign(dtype: DType) -> Source:
    return _one_op("AssignVariableOp", {"dtype": dtype, "validate_shape": True}, takes=dtype)


DESTROY = _one_op("DestroyResourceOp", {"ignore_lookup_error": True})
