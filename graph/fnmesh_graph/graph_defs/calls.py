"""Reads library functions as nodes, and inlines those whose insides a rewrite must see."""

from collections.abc import Iterator, Set
from dataclasses import replace

from fnmesh_graph import definitions, limits, ops, signatures
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs import selection
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import ARG, ImportedNode, type_list, typed
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDef


def is_plain(function: FunctionDef) -> bool:
    """Returns whether its signature stands alone, with no attributes for a caller to bind."""
    signature = function.signature
    return not signature.attr and not any(
        map(signatures.is_list, (*signature.input_arg, *signature.output_arg))
    )


def read(function: FunctionDef, catalog: Catalog) -> Cut:
    try:
        return _Reader(function, catalog).read()
    except Error as error:
        raise error.at(function=function.signature.name) from None


class _Reader:
    def __init__(self, function: FunctionDef, catalog: Catalog) -> None:
        self._function = function
        self._catalog = catalog
        self._written = {node.name: node for node in function.node_def}
        self._args = {
            arg.name: ImportedNode(arg.name, ARG, attrs={"T": typed(arg.type)})
            for arg in function.signature.input_arg
        }
        self._outputs: dict[str, dict[str, list[Ref]]] = {}

    def read(self) -> Cut:
        function = self._function
        results = []
        for output in function.signature.output_arg:
            if len(refs := self._refs(function.ret.get(output.name, ""))) != 1:
                raise invalid(f"output {output.name!r} must be one tensor, not {len(refs)}")
            results += refs
        cut = Cut(list(self._args.values()), [], results, sorted(function.control_ret.values()))
        positions = {name: position for position, name in enumerate(self._written)}
        cut = cut._replace(nodes=selection.in_order(selection.reach(cut.roots, self._find), positions))
        selection.check(cut, self._catalog)
        return cut

    def _find(self, name: str) -> ImportedNode | None:
        if name in self._args:
            return None
        node = self._bare(name)
        texts = self._written[name].input
        inputs = tuple(ref for text in texts if text[:1] != "^" for ref in self._refs(text))
        return replace(node, inputs=inputs, after=tuple(text[1:] for text in texts if text[:1] == "^"))

    def _bare(self, name: str) -> ImportedNode:
        if name not in self._written:
            raise invalid(f"{name!r} names no node or argument of the function")
        return self._catalog.node(self._written[name])

    def _refs(self, text: str) -> list[Ref]:
        name, _, output = text.partition(":")
        if name in self._args:
            return [Ref(name)]
        if name not in self._outputs:
            known = self._outputs[name] = {}
            for position, slot in enumerate(self._catalog.outputs(self._bare(name))):
                known.setdefault(slot.arg.name, []).append(Ref(name, position))
                known[f"{slot.arg.name}:{slot.position}"] = [Ref(name, position)]
        if output not in self._outputs[name]:
            raise invalid(f"{text!r} names no output; write it as 'node:output:index'")
        return self._outputs[name][output]


def inline(cut: Cut, catalog: Catalog, wanted: Set[str] | None = None) -> Cut:
    """Inlines the calls that lead to one of the wanted ops, or else all calls."""
    inliner = _Inliner(catalog, wanted)
    return cut._replace(nodes=[inner for node in cut.nodes for inner in inliner.expand(node, ())])


class _Inliner:
    def __init__(self, catalog: Catalog, wanted: Set[str] | None) -> None:
        self._catalog = catalog
        self._wanted = wanted
        self._leads: dict[str, bool] = {}
        self._count = 0

    def expand(self, call: ImportedNode, callers: tuple[str, ...]) -> Iterator[ImportedNode]:
        name = self._catalog.attr(call, "f").func.name if call.op in ops.CALLS else call.op
        if not self._catalog.is_function(name) or name in callers or not self._is_wanted(name, 0):
            yield call
            return
        body = read(self._catalog.function(name), self._catalog)
        self._count += len(body.nodes) + 1
        if self._count > limits.MAX_NODES or len(callers) >= limits.MAX_NESTING:
            raise exhausted("with its callees inlined, the graph is too large or too deep").at(node=call.name)
        if (len(call.inputs), len(self._catalog.outputs(call))) != (len(body.args), len(body.results)):
            raise invalid(f"the call does not fit the signature of {name!r}").at(node=call.name)
        passed = {arg.name: ref for arg, ref in zip(body.args, call.inputs)}

        def moved(ref: Ref) -> Ref:
            return passed.get(ref.name) or Ref(f"{call.name}:{ref.name}", ref.output)

        start = ImportedNode(f"{call.name}::start", "NoOp", after=call.after)
        yield start
        for node in body.nodes:
            inner = replace(
                node,
                name=moved(node.output).name,
                inputs=tuple(map(moved, node.inputs)),
                after=(start.name, *(moved(Ref(source)).name for source in node.after)),
                device=node.device or call.device,
            )
            yield from self.expand(inner, (*callers, name))
        end = replace(call, after=(start.name, *(moved(Ref(target)).name for target in body.targets)))
        types = type_list(slot.dtype for slot in self._catalog.outputs(call))
        yield (
            end.becoming("IdentityN", *map(moved, body.results), T=types)
            if body.results
            else end.becoming("NoOp")
        )

    def _is_wanted(self, name: str, depth: int) -> bool:
        if name not in self._leads:
            self._leads[name] = False  # for a function that calls itself
            function = self._catalog.function(name)
            self._leads[name] = is_plain(function) and (self._wanted is None or self._holds(function, depth))
        return self._leads[name]

    def _holds(self, function: FunctionDef, depth: int) -> bool:
        if any(node.op in (self._wanted or ()) for node in function.node_def):
            return True
        callees = (callee for node in function.node_def for callee in definitions.callees(node))
        return depth < limits.MAX_NESTING and any(
            self._catalog.is_function(callee) and self._is_wanted(callee, depth + 1) for callee in callees
        )
