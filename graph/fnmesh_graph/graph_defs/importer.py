"""The entry points: a GraphDef, indexed once, and the functions that can be cut from it."""

import difflib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fnmesh_graph import definitions
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs import conversion, restores, selection
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.conversion import PLACEHOLDERS
from fnmesh_graph.graph_defs.nodes import ARG, ImportedNode, typed
from fnmesh_graph.graph_defs.restores import SavedTensor
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_graph.library import no_kernels
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary, GraphDef

_FEEDABLE = PLACEHOLDERS | {"PlaceholderWithDefault"}
# Up to this version of the format, a placeholder with an empty shape had an unknown one.
_LAST_WITH_AMBIGUOUS_SCALARS = 21
# Comparing names is slow, so only this many are searched for a near one.
_SUGGESTION_POOL = 5000
_IDLE = ("Identity", "NoOp")
_ASSIGNMENT = ["AssignVariableOp", "VarHandleOp"]


@dataclass(frozen=True)
class RestoreStep:
    """A function, last in `library`, that takes `tensors` and stores them in one variable or table."""

    name: str
    tensors: tuple[SavedTensor, ...]
    resource: str  # as `resource_name` gives it
    cut: Cut
    convert: Callable[[str, Cut], FunctionDefLibrary]

    @functools.cached_property
    def library(self) -> FunctionDefLibrary:
        """Is made on demand, since most steps only assign a tensor, which needs no function."""
        return self.convert(self.name, self.cut)

    def assigned_handle(self) -> Mapping[str, AttrValue] | None:
        """Returns the attributes of the variable's handle, if the step only assigns its tensor to that."""
        nodes = [(node.op, node.attrs) for node in self.cut.nodes if node.op not in _IDLE]
        if sorted(op for op, _ in nodes) != _ASSIGNMENT:  # a reference variable becomes one too
            nodes = [
                (node.op, node.attr) for node in self.library.function[-1].node_def if node.op not in _IDLE
            ]
        is_assignment = len(self.tensors) == 1 and sorted(op for op, _ in nodes) == _ASSIGNMENT
        return dict(nodes)["VarHandleOp"] if is_assignment else None


def to_library(
    graph_def: GraphDef,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    targets: Sequence[str] = (),
    *,
    container: str = "",
    prefix: str = "",
    clear_devices: bool = False,
) -> FunctionDefLibrary:
    """Makes a single cut of a graph: see `Importer`."""
    importer = Importer(graph_def, container=container, prefix=prefix, clear_devices=clear_devices)
    return importer.cut(name, inputs, outputs, targets)


def sinks(graph_def: GraphDef) -> list[str]:
    """Returns the nodes that no other waits for. Running them runs the whole graph."""
    used = {definitions.source_name(text) for node in graph_def.node for text in node.input}
    return [node.name for node in graph_def.node if node.name not in used]


class Importer:
    """Cuts functions from one graph. All its cuts share their variables, tables and library functions.

    `container` goes before the container of every variable and table, and `prefix` before the name of
    every library function. `clear_devices` drops all device requests.
    """

    def __init__(
        self, graph_def: GraphDef, *, container: str = "", prefix: str = "", clear_devices: bool = False
    ) -> None:
        self._graph = graph_def
        self._catalog = Catalog(graph_def.library, container, prefix, clear_devices)
        self._positions: dict[str, int] = {}
        for position, node in enumerate(graph_def.node):
            if self._positions.setdefault(node.name, position) != position:
                raise invalid(f"the graph has two nodes named {node.name!r}; give each its own name")
        self._nodes: dict[str, ImportedNode] = {}
        self._modern: dict[str, tuple[list[FunctionDef], list[str]]] = {}

    def cut(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        targets: Sequence[str] = (),
        *,
        assets: Sequence[str] = (),
        filenames: Sequence[str] = (),
    ) -> FunctionDefLibrary:
        """Returns the function `name` from the inputs to the outputs, after all the functions that it needs.

        Tensors are named `x` or `x:0`. `targets` are nodes to run for their effects. `assets` are tensors
        that hold the path of a file: they follow the inputs as arguments, and take the file's contents.
        A decision forest also needs their `filenames`.
        """
        cut = self._select([*inputs, *assets], outputs, targets)
        contents = dict(zip((arg.output for arg in cut.args[len(inputs) :]), filenames or assets))
        return self._library(conversion.convert(name, cut, self._catalog, contents))

    def restore_steps(self, name: str, restore_op: str) -> list[RestoreStep]:
        """Functions named `name/0`, `name/1`... that together do what a saver's restore op does."""
        pieces = restores.split(self._select([], [], [restore_op]), self._catalog)
        return [
            RestoreStep(f"{name}/{number}", piece.tensors, piece.resource, piece.cut, self._convert)
            for number, piece in enumerate(pieces)
        ]

    def _convert(self, name: str, cut: Cut) -> FunctionDefLibrary:
        return self._library(conversion.convert(name, cut, self._catalog))

    def _select(self, inputs: Sequence[str], outputs: Sequence[str], targets: Sequence[str]) -> Cut:
        fed: dict[Ref, ImportedNode] = {}
        for text in inputs:
            if (ref := self._tensor(text)) in fed:
                raise invalid(f"{text!r} is among the inputs twice; name it once")
            fed[ref] = self._argument(ref)
        args = {arg.name for arg in fed.values()}
        # A placeholder that is fed has nothing left to run.
        idle = {ref.name for ref in fed if self._node(ref.name).op in _FEEDABLE}

        def source(ref: Ref) -> Ref:
            return fed[ref].output if ref in fed else ref

        def find(name: str) -> ImportedNode | None:
            if name in args:
                return None
            node = self._node(name)
            if idle.isdisjoint(node.after) and not any(ref in fed for ref in node.inputs):
                return node
            after = tuple(other for other in node.after if other not in idle)
            return replace(node, inputs=tuple(map(source, node.inputs)), after=after)

        effects = [self._known(text.removeprefix("^")).name for text in targets]
        results = [source(self._tensor(text)) for text in outputs]
        cut = Cut(list(fed.values()), [], results, [name for name in effects if name not in idle])
        cut = cut._replace(nodes=selection.in_order(selection.reach(cut.roots, find), self._positions))
        selection.check(cut, self._catalog)
        return cut

    def _node(self, name: str) -> ImportedNode:
        if name not in self._nodes:
            written = self._catalog.adapted(self._graph.node[self._positions[name]])
            try:
                inputs = tuple(self._known(text) for text in written.input if text[:1] != "^")
                after = tuple(self._known(text[1:]).name for text in written.input if text[:1] == "^")
            except Error as error:
                raise invalid(error.message).at(node=name) from None
            self._nodes[name] = replace(self._catalog.node(written), inputs=inputs, after=after)
        return self._nodes[name]

    def _known(self, text: str) -> Ref:
        ref = Ref.parse(text)
        if ref.name not in self._positions:
            cure = _suggestion(ref.name, self._positions)
            raise not_found(f"the graph has no node named {ref.name!r}; {cure}")
        return ref

    def _tensor(self, text: str) -> Ref:
        ref = self._known(text)
        if ref.output >= (count := len(self._catalog.outputs(self._node(ref.name)))):
            raise selection.missing_output(ref, count)
        return ref

    def _argument(self, ref: Ref) -> ImportedNode:
        node = self._node(ref.name)
        attrs = {"T": typed(self._catalog.outputs(node)[ref.output].dtype)}
        if node.op in _FEEDABLE and "shape" in node.attrs:
            shape = node.attrs["shape"].shape
            is_old = (self._graph.versions.producer or self._graph.version) <= _LAST_WITH_AMBIGUOUS_SCALARS
            if shape.dim or not (shape.unknown_rank or (is_old and node.op == "Placeholder")):
                attrs["shape"] = node.attrs["shape"]
        if "shape" not in attrs and not (recorded := node.recorded_shape(ref.output)).unknown_rank:
            attrs["shape"] = AttrValue(shape=recorded)
        return ImportedNode(f"{ref.name}:{ref.output}", ARG, attrs=attrs)

    def _library(self, own: Sequence[FunctionDef]) -> FunctionDefLibrary:
        library = FunctionDefLibrary()
        reached: dict[str, list[FunctionDef]] = {}
        pending = self._callees(own)
        while pending:
            if (name := pending.pop()) in reached:
                continue
            if name not in self._modern:
                functions = conversion.modernize(self._catalog.function(name), self._catalog)
                self._modern[name] = functions, self._callees(functions)
            reached[name], callees = self._modern[name]
            pending += callees
            if gradient := self._catalog.gradients.get(name):
                library.gradient.add(function_name=name, gradient_func=gradient)
                pending.append(gradient)
        for function in itertools.chain(*reversed(reached.values()), own):
            library.function.add().CopyFrom(function)
        return library

    def _callees(self, functions: Sequence[FunctionDef]) -> list[str]:
        """Returns the other functions that these need."""
        own = {function.signature.name for function in functions}
        nodes = [node for function in functions for node in definitions.live_nodes(function)]
        if unknown := {node.op: node.name for node in nodes if not self._catalog.knows(node.op)}:
            raise no_kernels(unknown)
        return [name for node in nodes for name in definitions.callees(node) if name not in own]


def _suggestion(name: str, names: Mapping[str, int]) -> str:
    last = name.rpartition("/")[2].lower()
    near = list(itertools.islice((other for other in names if other.rpartition("/")[2].lower() == last), 3))
    near = near or difflib.get_close_matches(name[:200], list(itertools.islice(names, _SUGGESTION_POOL)))
    if near:
        return f"did you mean {' or '.join(map(repr, near))}?"
    return (
        f"its nodes start with {', '.join(map(repr, itertools.islice(names, 5)))}" if names else "it is empty"
    )
