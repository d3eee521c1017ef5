"""Inlines calls, and lowers If, Case and While to nodes that hold their own bodies."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fnmesh_graph import definitions, devices, limits, ops
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.rewrites import fused_ops
from fnmesh_graph.xla import computations
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tensors import Shape

_BOOL = np.dtype(bool)
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2"})
_MOVING_OPS = ops.FREE | {"SpaceToBatchND", "BatchToSpaceND"}
_WRAPPED_OPS = frozenset({
    "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "Conv3D", "Conv3DBackpropInputV2",
    "Conv3DBackpropFilterV2", "Mean",
})  # fmt: skip


def inline(callee: Callee, lookup: Lookup) -> Graph:
    """Returns the graph of a function with its callees inside it.

    Only recursive and `_noinline` ones stay calls.

    The order of the nodes stands for the control edges from here on. An edge survives only if it
    comes from a check, so that the caller gets the check's error and not one of its consequences.
    """
    library = _Library(lookup)
    args = library.graph(callee).args
    builder = _Builder(library, args)
    return builder.finish(builder.call(callee, Node("", ops.CALL, builder.inputs), _Scope()).outputs)


class _Library:
    """The functions of one plan, each read once, and the count of nodes made from them."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup
        self._graphs: dict[tuple[object, ...], Graph] = {}
        self._nodes = 0
        self.callees = functools.cache(self._callees)
        self.is_recursive = functools.cache(self._is_recursive)

    def key(self, callee: Callee) -> tuple[object, ...]:
        attrs = sorted(callee.attrs.items(), key=lambda item: item[0])
        return (
            callee.name,
            *(
                (name, value.SerializeToString(deterministic=True))
                for name, value in attrs
                if name[:1] != "_"
            ),
        )

    def graph(self, callee: Callee) -> Graph:
        if (key := self.key(callee)) not in self._graphs:
            self._graphs[key] = definitions.read(self.lookup(callee.name), callee.attrs, self.lookup)
        return self._graphs[key]

    def count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > limits.MAX_NODES:
            raise exhausted(
                f"with its callees inlined, the function passes the limit of {limits.MAX_NODES} nodes"
            )

    def _callees(self, name: str) -> frozenset[str]:
        try:
            definition = self.lookup(name)
        except Error:
            return frozenset()  # reported if a node that runs needs it
        return frozenset(callee for node in definition.node_def for callee in definitions.callees(node))

    def _is_recursive(self, name: str) -> bool:
        seen: set[str] = set()
        frontier = set(self.callees(name))
        while frontier and name not in frontier:
            seen |= frontier
            frontier = {callee for caller in frontier for callee in self.callees(caller)} - seen
        return bool(frontier)


def _wraps_one_op(graph: Graph) -> bool:
    """Returns whether a function's only work on floats is a convolution, its gradients or a mean.

    Keras asks XLA to compile such a function where TensorFlow's CPU kernel falls short, as for a grouped
    convolution. Doing so would gain nothing here, and would cost a compilation for each shape.
    """
    work = {node.op for node in graph.nodes if any(dtype.kind != "i" for dtype in node.dtypes)} - _MOVING_OPS
    return bool(work) and work <= _WRAPPED_OPS


@dataclass(frozen=True)
class _Scope:
    """What the nodes of a callee take from the place where it is called."""

    depth: int = 0
    kept: tuple[tuple[object, ...], ...] = ()  # the enclosing calls that a recursive call can return to
    forced: str = ""  # a device that overrides the nodes' own
    must_compile: bool = False


class _Lowered(NamedTuple):
    """What stands for a node of the definition."""

    outputs: Sequence[Ref]
    checks: tuple[str, ...] = ()  # the nodes that a control edge from it must wait for


class _Builder:
    """Collects the nodes of one graph: the main function, or the body of a loop, branch or call."""

    def __init__(self, library: _Library, args: Sequence[Arg]) -> None:
        self._library = library
        self._args = tuple(args)
        self._nodes: list[Node] = []
        self._names = {arg.name for arg in args}
        self._effects: dict[str, None] = {}
        self.inputs = tuple(Ref(arg.name) for arg in args)
        self._dtypes = {ref: arg.dtype for ref, arg in zip(self.inputs, args)}

    def finish(self, results: Sequence[Ref]) -> Graph:
        return Graph(self._args, tuple(self._nodes), tuple(results), tuple(self._effects))

    def call(self, callee: Callee, site: Node, scope: _Scope) -> _Lowered:
        """Adds a call. `site` gives its name, its inputs, its device and the checks that come before it."""
        library, key = self._library, self._library.key(callee)
        graph = library.graph(callee)
        wanted = [arg.dtype for arg in graph.args]
        _check_dtypes(f"the arguments of {callee.name!r}", wanted, self._types(site.inputs))
        definition = library.lookup(callee.name)
        must_compile, whole = (
            definitions.flag(definition, flag) for flag in ("_XlaMustCompile", "_noinline")
        )
        if must_compile and scope.depth and _wraps_one_op(graph):
            must_compile = whole = False
        scope = replace(scope, must_compile=scope.must_compile or must_compile)
        if scope.depth and not scope.must_compile and (fused := fused_ops.implemented_by(definition, wanted)):
            return self._add(replace(site, op=fused[0], attrs=fused[1]))
        if not (whole and scope.depth) and not library.is_recursive(callee.name):
            return self._expand(graph, site, scope)
        node = replace(site, name=site.name or callee.name, attrs={"function": callee.name})
        if key in scope.kept:
            types = graph.dtypes()
            return self._add(replace(node, op=ops.RECURSE, dtypes=tuple(types[ref] for ref in graph.results)))
        inner, inner_site = self._nested(node, site.inputs)
        results = inner._expand(graph, inner_site, replace(scope, kept=(*scope.kept, key))).outputs
        return self._add(
            replace(node, op=ops.CALL, dtypes=inner._types(results), bodies=(inner.finish(results),))
        )

    def _expand(self, graph: Graph, site: Node, scope: _Scope) -> _Lowered:
        if scope.depth >= limits.MAX_NESTING:
            raise exhausted(f"calls, loops and branches are nested more than {limits.MAX_NESTING} deep")
        scope = replace(scope, depth=scope.depth + 1)
        self._library.count(len(graph.nodes) + 1)
        prefix = f"{site.name}/" if site.name else ""
        effects = {*graph.effects, *(name for node in graph.nodes for name in node.after)}
        made = {arg.name: _Lowered([ref]) for arg, ref in zip(graph.args, site.inputs)}
        for node in graph.nodes:
            # TensorFlow passes a guarded assertion's outcome on through an Identity.
            sources = node.sources if node.op == "Identity" else node.after
            after = [*site.after, *(check for source in sources for check in made[source].checks)]
            local = replace(
                node,
                name=prefix + node.name,
                inputs=tuple(made[ref.name].outputs[ref.output] for ref in node.inputs),
                after=tuple(dict.fromkeys(after)),
                device=scope.forced or devices.merge(site.device, node.device),
                must_compile=scope.must_compile,
                beside=tuple(prefix + name for name in node.beside),
            )
            try:
                made[node.name] = lowered = self._lower(local, scope, node.name in effects)
                _check_dtypes("the results", node.dtypes, self._types(lowered.outputs))
            except Error as error:
                raise node.origin.blame(error) from None
        checks = dict.fromkeys(check for name in graph.effects for check in made[name].checks)
        results = [made[ref.name].outputs[ref.output] for ref in graph.results]
        return _Lowered(results, self._join(replace(site, after=tuple(checks))))

    def _lower(self, node: Node, scope: _Scope, is_effect: bool) -> _Lowered:
        if node.op in ops.CALLS:
            # A direct call takes its whole body to its own device.
            forced = scope.forced or (node.device if "direct" in node.attrs else "")
            return self.call(node.attrs["f"], node, replace(scope, forced=forced))
        if node.op == "NoOp":
            return _Lowered((), self._join(node))
        if node.op in ops.WHILES:
            return self._loop(node, scope, is_effect)
        if node.op in ops.CASES:
            return self._branch(node, node.attrs["branches"], scope, is_effect)
        if node.op in ops.IFS:
            node = replace(node, inputs=(self._truth(node, node.inputs[:1]), *node.inputs[1:]))
            return self._branch(
                node, [node.attrs["else_branch"], node.attrs["then_branch"]], scope, is_effect
            )
        if node.op in computations.ATTRS:
            held = {name: self._computation(node.attrs[name], scope) for name in computations.ATTRS[node.op]}
            return self._add(replace(node, attrs={**node.attrs, **held}), is_effect)
        if node.op == "IdentityN":
            # Keras passes all its gradients through one, which would bring them all to one device.
            copies = [
                replace(node, op="Identity", inputs=(ref,), dtypes=(dtype,), attrs={"T": dtype}, shapes=())
                for ref, dtype in zip(node.inputs, node.dtypes)
            ]
            parts = [self._lower(copy, scope, is_effect) for copy in copies]
            return _Lowered([part.outputs[0] for part in parts], parts[0].checks)
        if node.op == "Identity" and not node.after and not node.device:
            if is_effect:
                self._effects[node.inputs[0].name] = None
            return _Lowered(node.inputs)
        return self._add(node, is_effect)

    def _computation(self, callee: Callee, scope: _Scope) -> Callee:
        inner = _Builder(self._library, self._library.graph(callee).args)
        results = inner.call(callee, Node("", ops.CALL, inner.inputs), _Scope(scope.depth)).outputs
        return computations.with_graph(callee, inner.finish(results))

    def _branch(self, node: Node, branches: Sequence[Callee], scope: _Scope, is_effect: bool) -> _Lowered:
        bodies = []
        for branch in branches:
            inner, site = self._nested(node, node.inputs[1:])
            results = inner.call(branch, site, scope).outputs
            _check_dtypes(f"the results of {branch.name!r}", node.dtypes, inner._types(results))
            bodies.append(inner.finish(results))
        return self._add(replace(node, op=ops.CASE, attrs={}, bodies=tuple(bodies)), is_effect)

    def _loop(self, node: Node, scope: _Scope, is_effect: bool) -> _Lowered:
        """Inlines a While node.

        The condition runs once before the loop and then at the end of its body, as the first value.
        """
        first = self._condition(node, scope)
        shapes = ((), *node.shapes) if len(node.shapes) == len(node.inputs) else ()
        inner, site = self._nested(node, (first, *node.inputs), shapes)
        results = inner.call(node.attrs["body"], replace(site, inputs=site.inputs[1:]), scope).outputs
        _check_dtypes("the results of the loop's body", node.dtypes, inner._types(results))
        copies = {copy.outputs[0]: copy.inputs[0] for copy in inner._nodes if copy.op == "Identity"}
        results = [
            arg if copies.get(result) == arg else result for arg, result in zip(site.inputs[1:], results)
        ]
        body = inner.finish([inner._condition(replace(site, inputs=tuple(results)), scope), *results])
        loop = replace(
            node,
            op=ops.WHILE,
            inputs=(first, *node.inputs),
            dtypes=(_BOOL, *node.dtypes),
            attrs={},
            bodies=(body,),
            shapes=shapes,
        )
        outputs, checks = self._add(loop, is_effect)
        return _Lowered(
            [loop.inputs[i] if body.passes_through(i) else outputs[i] for i in range(1, len(outputs))], checks
        )

    def _condition(self, loop: Node, scope: _Scope) -> Ref:
        site = replace(loop, name=f"{loop.name}/cond")
        return self._truth(site, self.call(loop.attrs["cond"], site, scope).outputs)

    def _truth(self, site: Node, refs: Sequence[Ref]) -> Ref:
        if len(refs) != 1:
            raise invalid(f"a condition must be one tensor, not {len(refs)}")
        attrs = {"T": self._dtypes[refs[0]]}
        node = Node(f"{site.name}/truth", ops.TRUTH, tuple(refs), (_BOOL,), attrs, origin=site.origin)
        return self._add(node, is_effect=False).outputs[0]

    def _nested(
        self, site: Node, inputs: Sequence[Ref], shapes: Sequence[Shape] = ()
    ) -> tuple["_Builder", Node]:
        """Returns a builder for a body of `site`, and the site as seen from within it."""
        declared = itertools.zip_longest(self._types(inputs), shapes)
        inner = _Builder(self._library, [Arg(f"arg:{i}", *item) for i, item in enumerate(declared)])
        return inner, replace(site, inputs=inner.inputs, after=())

    def _join(self, site: Node) -> tuple[str, ...]:
        """Returns at most one node that stands for all of `site.after`, so that edges do not multiply."""
        if len(site.after) < 2:
            return site.after
        return self._add(
            Node(site.name, "NoOp", after=site.after, origin=site.origin), is_effect=False
        ).checks

    def _add(self, node: Node, is_effect: bool = True) -> _Lowered:
        while node.name in self._names:
            node = replace(node, name=f"{node.name}_{len(self._nodes)}")
        self._names.add(node.name)
        self._nodes.append(node)
        self._dtypes.update(zip(node.outputs, node.dtypes))
        if is_effect:
            self._effects[node.name] = None
        relays = node.op in ("NoOp", "Identity") and node.after
        checks = node.op in _CHECKS or any(
            inner.op in _CHECKS for body in node.bodies for inner in body.walk()
        )
        return _Lowered(node.outputs, (node.name,) if relays or checks else ())

    def _types(self, refs: Sequence[Ref]) -> tuple[DType, ...]:
        return tuple(self._dtypes[ref] for ref in refs)


def _check_dtypes(what: str, wanted: Sequence[DType], found: Sequence[DType]) -> None:
    if tuple(wanted) != tuple(found):
        wanted_text, found_text = (", ".join(map(dtypes.name, types)) for types in (wanted, found))
        raise invalid(f"{what} must be ({wanted_text}), but are ({found_text})")
