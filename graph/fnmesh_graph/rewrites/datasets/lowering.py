"""Copies a graph, with loops in place of its dataset ops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fnmesh_graph import definitions, limits, ops, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.gradients.body import Value
from fnmesh_graph.graph import Graph, Node, Origin, Ref
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.rewrites.datasets.consumers import Iterator, Unused
from fnmesh_graph.rewrites.datasets.indexed import ENDLESS
from fnmesh_graph.rewrites.datasets.scope import BOOL, Scope, Values
from fnmesh_graph.rewrites.datasets.streams import Dataset
from fnmesh_graph.rewrites.datasets.transformations import MAKERS, Site
from fnmesh_protos.dtypes import VARIANT
from fnmesh_protos.errors import Error, exhausted, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE

# Their signatures call them stateful, but running them once more or less changes no result.
_WITHOUT_EFFECT = (
    signatures.RESOURCE_READERS | ops.DATASET_OPS | ops.TABLE_HANDLES | ops.PLAIN_HANDLES | {"Assert"}
)
# What the inputs of dataset ops must be, by name. Any other is a tensor, or is captured.
_KINDS: dict[str, type] = {
    **dict.fromkeys(["dataset", "input_dataset", "input_datasets", "another_dataset"], Dataset),
    "iterator": Iterator,
    "cache": Unused,
    "other_arguments": object,
}


def lower_datasets(graph: Graph, lookup: Lookup) -> Graph:
    if not _has_datasets(graph):
        return graph
    lowering, scope = _Lowering(graph, lookup), Scope(Origin())
    args = [scope.arg(arg.dtype, arg.name) for arg in graph.args]
    results = _tensors(lowering.copy(scope, graph, args))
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


def _integer(value: Value) -> int | None:
    known = value.known()
    return int(known.item()) if known is not None and known.size == 1 else None


def _tensors(items: Sequence[Any]) -> Values:
    if not all(isinstance(item, Value) for item in items):
        raise unimplemented(
            "a dataset or an iterator cannot be a result, an element, or the outcome of a loop or a branch; "
            "use it up where it is made"
        )
    return items


@dataclass(frozen=True)
class _Function:
    lowering: "_Lowering"
    graph: Graph
    captured: Sequence[Any]
    gives_dataset: bool
    has_effects: bool

    def __call__(self, scope: Scope, args: Values) -> Sequence[Any]:
        self.lowering.note_use(self.graph)
        results = self.lowering.copy(scope, self.graph, [*args, *self.captured])
        return results if self.gives_dataset else _tensors(results)


class _Lowering:
    def __init__(self, graph: Graph, lookup: Lookup) -> None:
        self._lookup = lookup
        self._graphs: dict[Any, Graph] = {}
        self._used: set[Graph] = set()
        self._depth = self._count = 0
        inputs = (arg for op in self._effects(graph) for arg in signatures.signature(op).input_arg)
        self._writes = any(arg.type == DT_RESOURCE for arg in inputs)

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

    def _effects(self, graph: Graph) -> set[str]:
        return {op for op in self._reach(graph) - _WITHOUT_EFFECT if signatures.signature(op).is_stateful}

    def _reads_changing_state(self, node: Node, inputs: Sequence[Any]) -> bool:
        """Returns whether the elements of a dataset op may follow from a resource that the call writes."""
        if any(isinstance(x, Dataset) and x.is_unsteady for x in inputs):
            return True
        graph = self._graph_of(node)
        return self._writes and graph is not None and bool(self._reach(graph) & signatures.RESOURCE_READERS)

    def _may_be_endless(self, node: Node, inputs: Sequence[Any]) -> bool:
        sources = [x.may_be_endless for x in inputs if isinstance(x, Dataset)]
        match node.op:
            case "RangeDataset":
                return (stop := _integer(inputs[1])) is not None and abs(stop) >= ENDLESS
            case "RepeatDataset":
                return any(sources) or (count := _integer(inputs[1])) is None or count < 0
            case "TakeDataset":
                return any(sources) and ((count := _integer(inputs[1])) is None or count < 0)
            case "ZipDataset":
                return all(sources)
        graph = self._graph_of(node)
        return any(sources) or (graph is not None and "RepeatDataset" in self._reach(graph))

    def note_use(self, function: Graph) -> None:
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
            isinstance(x, Value) and x.dtype != arg.dtype for x, arg in zip(args, graph.args)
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
            bodies.append((inner, [x for x in args if isinstance(x, Value)], _tensors(results)))
        tensors = [x for x in inputs if isinstance(x, Value)]
        if node.op == ops.CASE:
            return scope.enclose(node, tensors, bodies)
        outputs = iter(scope.enclose(replace(node, dtypes=tuple(x.dtype for x in tensors)), tensors, bodies))
        return [next(outputs) if is_passed else x for x, is_passed in zip(operands, is_tensor)]

    def _dataset_op(self, scope: Scope, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        args, groups = signatures.signature(node.op).input_arg, []
        for arg, slots in zip(args, signatures.arg_ranges(args, node.attrs).values()):
            group = inputs[slots.start : slots.stop]
            if not all(isinstance(x, _KINDS.get(arg.name, Value)) for x in group):
                raise unimplemented(
                    f"the input {arg.name!r} of {node.op} is a dataset or an iterator that comes from "
                    "outside the function, or is part of an element; make the dataset inside, of tensors"
                )
            groups.append(group if signatures.is_list(arg) else group[0])

        def function(captured: Sequence[Any]) -> _Function:
            graph = self._graph_of(node)
            assert graph is not None
            gives_dataset = node.op == "FlatMapDataset"
            wanted = {"ScanDataset": ("Tstate", "output_types")}.get(node.op, ("output_types",))
            types = tuple(dtype for attr in wanted for dtype in node.attrs[attr])
            types = (VARIANT,) if gives_dataset else (BOOL,) if "predicate" in node.attrs else types
            if graph.result_dtypes() != types:
                raise invalid(f"the function of {node.op} returns other dtypes than the op declares")
            return _Function(self, graph, captured, gives_dataset, bool(self._effects(graph)))

        site = Site(scope, node.attrs, function)
        made = MAKERS[node.op](site, *groups)
        if not isinstance(made, Dataset):
            return list(made)
        is_unsteady = made.has_effects or self._reads_changing_state(node, inputs)
        return [
            replace(
                made,
                types=site.types,
                is_unsteady=is_unsteady,
                may_be_endless=self._may_be_endless(node, inputs),
            )
        ]
