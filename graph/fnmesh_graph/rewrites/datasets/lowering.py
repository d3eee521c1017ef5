"""Copies a graph, with loops in place of its dataset ops."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fnmesh_graph import definitions, limits, ops, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.graph import Graph, Node, Origin, Ref
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.rewrites.datasets import reordering, streams, traits  # noqa: F401  (it declares makers)
from fnmesh_graph.rewrites.datasets.consumers import CONSUMERS, Iterator, Unused
from fnmesh_graph.rewrites.datasets.scope import BOOL, Scope, only_tensors
from fnmesh_graph.rewrites.datasets.streams import Dataset, Element, Reshuffled
from fnmesh_graph.rewrites.datasets.traits import Traits
from fnmesh_graph.rewrites.datasets.transformations import MAKERS, Function, Site
from fnmesh_protos.dtypes import RESOURCE, VARIANT
from fnmesh_protos.errors import Error, exhausted, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import FunctionDef

# They say for themselves when a pass over their input begins. Any other step begins one with its own.
_BEGIN_PASSES = frozenset({"RepeatDataset", "CacheDataset", "CacheDatasetV2", traits.SHUFFLE})
_EXPANDING = frozenset({"FlatMapDataset", "InterleaveDataset", "ParallelInterleaveDatasetV4"})
# What the inputs of dataset ops must be, by name. Any other is a tensor, or is captured.
_KINDS: dict[str, type] = {
    **dict.fromkeys(["dataset", "input_dataset", "input_datasets", "another_dataset"], Dataset),
    "iterator": Iterator,
    "cache": Unused,
    "seed_generator": object,
    "other_arguments": object,
}


def lower_datasets(graph: Graph, lookup: Lookup) -> Graph:
    if not _has_datasets(graph):
        return graph
    lowering, scope = _Lowering(graph, lookup), Scope(Origin())
    args = [scope.arg(arg.dtype, arg.name) for arg in graph.args]
    results = only_tensors(lowering.copy(scope, graph, args))
    return replace(scope.graph(args, results), args=graph.args)


def refusals(functions: Sequence[FunctionDef], lookup: Lookup) -> Iterable[Error]:
    """Yields what is wrong with the pipelines of those functions that none of the others calls."""
    nodes = [node for function in functions for node in function.node_def]
    if not any(node.op in ops.DATASET_OPS for node in nodes):
        return
    called = {callee for node in nodes for callee in definitions.callees(node)}
    for function in functions:
        if (name := function.signature.name) in called or function.signature.attr:
            continue
        try:
            lower_datasets(prune(inline(Callee(name), lookup)), lookup)
        except Error as error:
            # What is missing is an op, which has its own check, or a callee, which may be registered later.
            if error.code.name != "NOT_FOUND":
                yield error.at(function=name)


def _has_datasets(graph: Graph) -> bool:
    return any(node.op in ops.DATASET_OPS for node in graph.walk())


def _check_kinds(node: Node, inputs: Sequence[Any]) -> None:
    for name, slots in signatures.arg_ranges(signatures.signature(node.op).input_arg, node.attrs).items():
        if not all(isinstance(inputs[slot], _KINDS.get(name, Value)) for slot in slots):
            raise unimplemented(
                f"the input {name!r} of {node.op} is a dataset or an iterator that comes from "
                "outside the function, or is part of an element; make the dataset inside, of tensors"
            )


class _Lowering:
    def __init__(self, graph: Graph, lookup: Lookup) -> None:
        self._lookup = lookup
        self._graphs: dict[Any, Graph] = {}
        self._used: set[Graph] = set()
        self._depth = self._count = 0
        self._writes = traits.writes(self._reach(graph))

    def _graph_of(self, node: Node) -> Graph | None:
        """Returns the function of a dataset op."""
        callee = node.attrs.get("f") or node.attrs.get("predicate")
        if node.op not in ops.DATASET_OPS or callee is None:
            return None
        if callee.key not in self._graphs:
            self._graphs[callee.key] = prune(inline(callee, self._lookup))
        return self._graphs[callee.key]

    def _reach(self, graph: Graph) -> set[str]:
        """Returns the ops of a graph and of the functions of its datasets."""
        found, pending, seen = set(), [graph], {graph}
        while pending:
            for node in pending.pop().walk():
                found.add(node.op)
                if (inner := self._graph_of(node)) is not None and inner not in seen:
                    seen.add(inner)
                    pending.append(inner)
        return found

    def _note_use(self, function: Graph) -> None:
        """Refuses a second copy of a node with seeds, which would draw the same numbers as the first."""
        if function in self._used:
            for node in function.walk():
                if (node.attrs.get("seed") or node.attrs.get("seed2")) and signatures.signature(
                    node.op
                ).is_stateful:
                    cause = "a random op with seeds would repeat its numbers in this pipeline"
                    raise node.origin.blame(
                        unimplemented(f"{cause}; use a stateless op or a tf.random.Generator")
                    )
        self._used.add(function)

    def copy(self, scope: Scope, graph: Graph, args: Sequence[Any]) -> list[Any]:
        """Adds a graph's nodes to a scope. Arguments and results are tensors, datasets or iterators."""
        self._count += len(graph.nodes) + 1
        if self._count > limits.MAX_NODES or self._depth >= limits.MAX_NESTING:
            raise exhausted("with its datasets made into loops, the function is too large or too deep")
        if len(args) != len(graph.args) or any(
            x.dtype != arg.dtype if isinstance(x, Value) else arg.dtype not in (VARIANT, RESOURCE)
            for x, arg in zip(args, graph.args)
        ):
            raise invalid(
                "the function of a dataset does not suit its elements and the values that it captures"
            )
        self._depth += 1
        outer, items = scope.origin, {Ref(arg.name): x for arg, x in zip(graph.args, args)}
        names: dict[str, str] = {}
        for node in graph.nodes:
            scope.origin, count = node.origin, len(scope.nodes)
            moved = replace(
                node,
                after=tuple(names[name] for name in node.after if name in names),
                beside=tuple(names[name] for name in node.beside if name in names),
            )
            try:
                items.update(
                    zip(node.outputs, self._lower(scope, moved, [items[ref] for ref in node.inputs]))
                )
            except Error as error:
                raise node.origin.blame(error) from None
            if len(scope.nodes) > count and node.op not in ops.DATASET_OPS:
                names[node.name] = scope.nodes[-1].name
        scope.effects += [names[name] for name in graph.effects if name in names]
        scope.origin, self._depth = outer, self._depth - 1
        return [items[ref] for ref in graph.results]

    def _lower(self, scope: Scope, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        if node.op in ops.DATASET_OPS:
            return self._dataset_op(scope, node, inputs)
        if all(isinstance(x, Value) for x in inputs) and not any(map(_has_datasets, node.bodies)):
            added = scope.add(replace(node, inputs=tuple(scope.local(x).ref for x in inputs)))
            return [scope.value(ref) for ref in added.outputs]
        if node.op == "Identity":
            return inputs
        if node.op == ops.CALL and not any(inner.op == ops.RECURSE for inner in node.bodies[0].walk()):
            return self.copy(scope, node.bodies[0], inputs)
        if node.op in (ops.WHILE, ops.CASE):
            return self._control_flow(scope, node, inputs)
        raise unimplemented(f"{node.op} cannot take or hold a dataset or an iterator")

    def _control_flow(self, scope: Scope, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        """Copies a loop or a branch. The datasets among its inputs are known inside, and are not passed."""
        operands, bodies = inputs[node.op == ops.CASE :], []
        is_tensor = [isinstance(x, Value) for x in operands]
        for body in node.bodies:
            inner = Scope(node.origin)
            args = [inner.arg(x.dtype) if isinstance(x, Value) else x for x in operands]
            results = self.copy(inner, body, args)
            if node.op == ops.WHILE:
                results = [y for x, y in zip(args, results) if isinstance(x, Value) or y is not x]
            bodies.append((inner, [x for x in args if isinstance(x, Value)], only_tensors(results)))
        tensors = [x for x in inputs if isinstance(x, Value)]
        if node.op == ops.CASE:
            return scope.enclose(node, tensors, bodies)
        outputs = iter(scope.enclose(replace(node, dtypes=tuple(x.dtype for x in tensors)), tensors, bodies))
        return [next(outputs) if is_passed else x for x, is_passed in zip(operands, is_tensor)]

    def _dataset_op(self, scope: Scope, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        _check_kinds(node, inputs)
        if node.op in CONSUMERS:
            return list(self._make(scope, node, inputs, Traits()))
        graph = self._graph_of(node)
        # An op with a function has one source, and its other datasets are captured.
        sources, captured = (inputs, []) if graph is None else (inputs[:1], inputs[1:])
        own = traits.infer(
            node,
            scope,
            inputs,
            [x.traits for x in inputs if isinstance(x, Dataset)],
            set() if graph is None else self._reach(graph),
            self._writes,
        )
        if any(isinstance(x, Reshuffled) for x in captured):
            own = replace(own, has_effects=True)

        def begin(inner: Scope) -> Dataset:
            outer, inner.origin = inner.origin, node.origin
            begun = [streams.begun(inner, x) if isinstance(x, Dataset) else x for x in sources]
            try:
                made: Dataset = self._make(inner, node, [*begun, *captured], own)
            except Error as error:
                raise node.origin.blame(error) from None
            inner.origin = outer
            return made

        if node.op not in _BEGIN_PASSES and any(isinstance(x, Reshuffled) for x in sources):
            return [replace(streams.reshuffled(begin), traits=own)]
        return [replace(self._make(scope, node, inputs, own), traits=own)]

    def _make(self, scope: Scope, node: Node, inputs: Sequence[Any], own: Traits) -> Any:
        args, groups = signatures.signature(node.op).input_arg, []
        for slots, arg in zip(signatures.arg_ranges(args, node.attrs).values(), args):
            group = inputs[slots.start : slots.stop]
            groups.append(group if signatures.is_list(arg) else group[0])
        make = CONSUMERS.get(node.op) or MAKERS[node.op]
        return make(Site(scope, node.attrs, partial(self._function, node), own), *groups)

    def _function(self, node: Node, captured: Sequence[Any]) -> Function:
        graph = self._graph_of(node)
        assert graph is not None
        wanted = {"ScanDataset": ("Tstate", "output_types")}.get(node.op, ("output_types",))
        types = tuple(dtype for attr in wanted for dtype in node.attrs[attr])
        types = (VARIANT,) if node.op in _EXPANDING else (BOOL,) if "predicate" in node.attrs else types
        if graph.result_dtypes() != types:
            raise invalid(f"the function of {node.op} returns other dtypes than the op declares")
        if node.op != "ReduceDataset" and any(isinstance(x, Dataset) and x.traits.shuffles for x in captured):
            raise traits.unknown_order()

        def call(scope: Scope, args: Element) -> Element:
            self._note_use(graph)
            return self.copy(scope, graph, [*args, *captured])

        return call
