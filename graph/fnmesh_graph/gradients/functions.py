"""The functions that one differentiation reads, with their calls inlined, and those that it makes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from fnmesh_graph import definitions, devices, limits, ops, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.definitions import Lookup
from fnmesh_graph.gradients.body import Body, Value
from fnmesh_graph.gradients.writing import OVERRIDE, write
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.signatures import RESOURCE_READERS
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDef

CALL = "StatefulPartitionedCall"
BRANCHES = ops.IFS | ops.CASES
NESTING = ops.CALLS | BRANCHES | ops.WHILES


def branches(node: Node) -> list[Callee]:
    if node.op in ops.CASES:
        return list(node.attrs["branches"])
    return [node.attrs["then_branch"], node.attrs["else_branch"]]


def callees(node: Node) -> list[Callee]:
    """Returns the functions that take the node's inputs, or all but the first of them for a branch."""
    if node.op in BRANCHES:
        return branches(node)
    if node.op in ops.WHILES:
        return [node.attrs["body"], node.attrs["cond"]]
    return [node.attrs["f"]] if node.op in ops.CALLS else []


class Functions:
    def __init__(self, lookup: Lookup, gradient_of: Callable[[str], str]) -> None:
        """`gradient_of` gives the function that a GradientDef names, or else ""."""
        self.gradient_of = gradient_of
        self.made: dict[str, FunctionDef] = {}
        self.links: dict[Hashable, list[int]] = {}  # see `activity.result_links`
        self._lookup = lookup
        self._graphs: dict[Hashable, Graph] = {}
        self._invariants: dict[Hashable, frozenset[int]] = {}
        self._reached: dict[str, set[str]] = {}
        self._depth = 0

    def find(self, name: str) -> FunctionDef:
        return self.made[name] if name in self.made else self._lookup(name)

    def define(self, graph: Graph, stem: str, role: str, output_names: Sequence[str] = ()) -> Callee:
        definition = write(graph, stem, role, output_names)
        self.made[definition.signature.name] = definition
        return Callee(definition.signature.name)

    def read(self, callee: Callee) -> Graph:
        if callee.key not in self._graphs:
            definition = self.find(callee.name)
            graph = definitions.read(definition, callee.attrs, self.find)
            # Every traced call has this note, and there it means the callee's own gradient.
            notes = {
                node.name: {OVERRIDE: node.attr[OVERRIDE].s.decode(errors="replace")}
                for node in definition.node_def
                if OVERRIDE in node.attr and signatures.is_op(node.op) and node.op not in ops.CALLS
            }
            nodes = [
                replace(n, attrs={**n.attrs, **notes[n.name]}) if n.name in notes else n for n in graph.nodes
            ]
            self._graphs[callee.key] = replace(graph, nodes=tuple(nodes))
        return self._graphs[callee.key]

    def open(self, callee: Callee) -> tuple[Body, list[Value], list[Value]]:
        """Returns a new body that computes the function, with its arguments and its results."""
        body = Body()
        args = [body.arg(arg.dtype) for arg in self.read(callee).args]
        return body, args, self.call(body, callee, args)

    def call(
        self, body: Body, callee: Callee, inputs: Sequence[Value], site: Node | None = None
    ) -> list[Value]:
        """Adds a call, inlined unless the function is recursive or has a GradientDef."""
        site = site or Node("", CALL)
        graph = self.read(callee)
        wanted, given = [arg.dtype for arg in graph.args], [value.dtype for value in inputs]
        check_dtypes(f"the arguments of {callee.name!r}", wanted, given)
        if not self.gradient_of(callee.name) and not self.is_recursive(callee.name):
            return self._inline(body, graph, inputs, site)
        results = graph.result_dtypes()
        attrs = {
            "f": callee,
            "Tin": tuple(given),
            "Tout": results,
            "config": "",
            "config_proto": "",
            "executor_type": "",
        }
        refs = tuple(value.ref for value in inputs)
        return self._add(
            body, replace(site, name=site.name or "call", op=CALL, inputs=refs, dtypes=results, attrs=attrs)
        )

    def _inline(self, body: Body, graph: Graph, inputs: Sequence[Value], site: Node) -> list[Value]:
        if self._depth >= limits.MAX_NESTING:
            raise exhausted(f"calls, loops and branches are nested more than {limits.MAX_NESTING} deep")
        self._depth += 1
        prefix = f"{site.name}/" if site.name else ""
        values = {Ref(arg.name): value for arg, value in zip(graph.args, inputs)}
        ends: dict[str, list[str]] = {}  # what a control edge from each node must wait for
        awaited = {*graph.effects, *(name for node in graph.nodes for name in node.after)}
        for node in graph.nodes:
            operands = [values[ref] for ref in node.inputs]
            local = replace(
                node,
                name=prefix + node.name,
                inputs=tuple(value.ref for value in operands),
                after=tuple(
                    dict.fromkeys([*site.after, *(end for name in node.after for end in ends[name])])
                ),
                device=(site.device if "direct" in site.attrs else "")
                or devices.merge(site.device, node.device),
                beside=tuple(prefix + name for name in node.beside) or site.beside,
            )
            effects = len(body.effects)
            try:
                if node.op in ops.CALLS:
                    outputs = self.call(body, node.attrs["f"], operands, local)
                    check_dtypes("the results", node.dtypes, [value.dtype for value in outputs])
                    if node.name in awaited:
                        body.add(Node(local.name, "NoOp", after=(*local.after, *body.effects[effects:])))
                else:
                    outputs = self._add(body, local)
            except Error as error:
                raise node.origin.blame(error) from None
            ends[node.name] = [body.nodes[-1].name] if node.name in awaited else []
            values.update(zip(node.outputs, outputs))
        body.effects += [end for name in graph.effects for end in ends[name]]
        self._depth -= 1
        return [values[ref] for ref in graph.results]

    def _add(self, body: Body, node: Node) -> list[Value]:
        """Adds a node. Where an output is only an input under another name, returns the input."""
        node = body.add(node)
        if any(self._stateful_ops(callee) - RESOURCE_READERS for callee in callees(node)):
            body.effects.append(node.name)  # it runs even if the derivative needs none of its results
        unchanged: frozenset[int] = frozenset()
        if node.op in ops.WHILES:
            unchanged = self.invariants(node.attrs["body"])
        elif node.op in ("Identity", "IdentityN") and OVERRIDE not in node.attrs:
            unchanged = frozenset(i for i, dtype in enumerate(node.dtypes) if dtype == RESOURCE)
        return [body.value(node.inputs[i] if i in unchanged else ref) for i, ref in enumerate(node.outputs)]

    def invariants(self, step: Callee) -> frozenset[int]:
        """Returns the positions of the values that the body of a loop never changes."""
        if step.key not in self._invariants:
            body, args, results = self.open(step)
            self._invariants[step.key] = frozenset(
                i for i, (arg, result) in enumerate(zip(args, results)) if body.source(result.ref) == arg.ref
            )
        return self._invariants[step.key]

    def is_recursive(self, name: str) -> bool:
        return name in self._reach(name)

    def writes(self, node: Node) -> bool:
        """Returns whether a loop or a branch may change a resource."""
        resource = dtypes.to_enum(RESOURCE)
        return any(
            arg.type == resource
            for callee in callees(node)
            for op in self._stateful_ops(callee) - RESOURCE_READERS
            for arg in signatures.signature(op).input_arg
        )

    def variable_dtypes(self, callee: Callee, seen: frozenset[str] = frozenset()) -> dict[int, DType]:
        """Returns what each resource argument holds, where the function uses it as a variable."""
        body, graph = Body(), self.read(callee)
        args = [body.arg(arg.dtype) for arg in graph.args]
        if callee.name in seen or all(arg.dtype != RESOURCE for arg in args):
            return {}
        self._inline(body, graph, args, Node("", CALL))
        held: dict[Ref, DType] = {}
        for node in body.nodes:
            operands = node.inputs[1:] if node.op in BRANCHES else node.inputs
            for inner in callees(node):
                found = self.variable_dtypes(inner, seen | {callee.name})
                held.update((operands[i], dtype) for i, dtype in found.items())
            if "dtype" in node.attrs and operands and (node.op in RESOURCE_READERS or not node.dtypes):
                held[operands[0]] = node.attrs["dtype"]
        return {i: held[arg.ref] for i, arg in enumerate(args) if arg.dtype == RESOURCE and arg.ref in held}

    def _stateful_ops(self, callee: Callee) -> set[str]:
        found = {op for op in self._reach(callee.name) if signatures.is_op(op)}
        return {op for op in found - NESTING if signatures.signature(op).is_stateful}

    def _reach(self, name: str) -> set[str]:
        """Returns the ops and functions that a function uses, at any depth."""
        if name not in self._reached:
            found: set[str] = set()
            pending = [name]
            while pending:
                nodes = definitions.live_nodes(self.find(pending.pop()))
                new = {used for node in nodes for used in (node.op, *definitions.callees(node))} - found
                found |= new
                pending += [used for used in new if not signatures.is_op(used)]
            self._reached[name] = found
        return self._reached[name]


def check_dtypes(what: str, wanted: Sequence[DType], found: Sequence[DType]) -> None:
    if tuple(wanted) != tuple(found):
        wanted_text, found_text = (", ".join(map(dtypes.name, types)) for types in (wanted, found))
        raise invalid(f"{what} must be ({wanted_text}), but are ({found_text})")
