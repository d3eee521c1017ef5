"""Moves guarded nodes into the branches of If and Case ops."""

from collections.abc import Sequence
from dataclasses import replace

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.collector import FunctionCollector, captures
from fnmesh_graph.graph_defs.control_flow.regions import irregular
from fnmesh_graph.graph_defs.control_flow.schedule import fork_of, schedule
from fnmesh_graph.graph_defs.nodes import JOIN, Guard, ImportedNode, type_list, typed, unique
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import DT_BOOL, DT_RESOURCE, TensorShapeProto

_ANY_SHAPE = AttrValue(list=AttrValue.ListValue(shape=[TensorShapeProto(unknown_rank=True)]))


def lower_branches(nodes: Sequence[ImportedNode], collector: FunctionCollector) -> list[ImportedNode]:
    """Returns the nodes in order and without guards. A JOIN becomes an Identity of the same name."""
    lowered = []
    holders: dict[str, str] = {}  # the conditional that each guarded node went into
    for step in _Bridges(collector).connect(schedule(nodes)):
        fork = fork_of(step[0])
        made = _conditional(step, *fork, collector) if fork else step
        after = unique(holders.get(name, name) for name in made[0].after)
        lowered += [made[0] if after == made[0].after else replace(made[0], after=after), *made[1:]]
        holders.update((node.name, made[0].name) for node in step if node.guards)
    return lowered


def _conditional(
    step: Sequence[ImportedNode], selector: Ref, count: int, collector: FunctionCollector
) -> list[ImportedNode]:
    joins = [node for node in step if not node.guards]
    members: list[list[ImportedNode]] = [[] for _ in range(count)]
    for node in step:
        if node.guards:
            members[node.guards[0].branch].append(replace(node, guards=node.guards[1:]))
    bodies = [lower_branches(nodes, collector) for nodes in members]
    results = [[join.inputs[1 + branch] for join in joins] for branch in range(count)]
    args = list(dict.fromkeys(ref for nodes, refs in zip(bodies, results) for ref in captures(nodes, refs)))
    functions = [collector.body("branch", args, nodes, refs) for nodes, refs in zip(bodies, results)]
    attrs = {
        "Tin": type_list(collector.dtypes[ref] for ref in args),
        "Tout": type_list(collector.dtypes[join.output] for join in joins),
    }
    if collector.dtypes[selector] == DT_BOOL and count == 2:
        op = "If"
        otherwise, then = (AttrValue(func=function) for function in functions)
        attrs |= {"Tcond": typed(DT_BOOL), "then_branch": then, "else_branch": otherwise}
    else:
        op = "Case"
        attrs["branches"] = AttrValue(list=AttrValue.ListValue(func=functions))
    own = {node.name for node in step}
    after = unique(name for node in step for name in node.after if name not in own)
    name = f"{(joins or step)[0].name.partition(':')[0]}:{op}_{next(collector.serials)}"
    conditional = collector.declare(ImportedNode(name, op, (selector, *args), after, attrs))
    return [conditional, *(collector.identity(join, Ref(name, slot)) for slot, join in enumerate(joins))]


class _Bridges:
    """Carries a value from a branch to the same branch of a later conditional, inside an optional."""

    def __init__(self, collector: FunctionCollector) -> None:
        self._collector = collector
        self._homes: dict[
            str, tuple[ImportedNode, list[ImportedNode]]
        ] = {}  # each guarded node of the earlier steps
        self._wrapped: dict[Ref, Ref] = {}

    def connect(self, steps: Sequence[list[ImportedNode]]) -> list[list[ImportedNode]]:
        connected = []
        for step in steps:
            if not fork_of(step[0]):
                connected.append(step)
                continue
            nodes: list[ImportedNode] = []
            local: dict[Ref, Ref] = {}
            for node in step:
                inputs = tuple(self._fetch(ref, nodes, local) for ref in node.inputs)
                nodes.append(replace(node, inputs=inputs, guards=self._guards(node, nodes, local)))
            self._homes.update((node.name, (node, nodes)) for node in nodes if node.guards)
            connected.append(nodes)
        return connected

    def _guards(
        self, node: ImportedNode, step: list[ImportedNode], local: dict[Ref, Ref]
    ) -> tuple[Guard, ...]:
        return tuple(
            guard._replace(selector=self._fetch(guard.selector, step, local)) for guard in node.guards
        )

    def _fetch(self, ref: Ref, step: list[ImportedNode], local: dict[Ref, Ref]) -> Ref:
        if ref.name not in self._homes:
            return ref
        if ref not in local:
            source, _ = self._homes[ref.name]
            guards = self._guards(source, step, local)
            if source.op == "Const":
                copy = replace(source, after=(source.name,))
            else:
                types = type_list([self._collector.dtypes[ref]])
                copy = source.becoming(
                    "OptionalGetValue", self._wrap(ref), output_types=types, output_shapes=_ANY_SHAPE
                )
            local[ref] = self._add(step, copy, guards)
        return local[ref]

    def _wrap(self, ref: Ref) -> Ref:
        if ref in self._wrapped:
            return self._wrapped[ref]
        source, step = self._homes[ref.name]
        if (dtype := self._collector.dtypes[ref]) == DT_RESOURCE:
            raise irregular("a resource that a branch makes is used after that branch").at(node=ref.name)
        bare = ImportedNode(source.name, "OptionalNone")
        value = self._add(
            step, bare.becoming("OptionalFromValue", ref, Toutput_types=type_list([dtype])), source.guards
        )
        for depth, guard in reversed(list(enumerate(source.guards))):
            outer = source.guards[:depth]
            options = [
                value
                if branch == guard.branch
                else self._add(step, bare, (*outer, guard._replace(branch=branch)))
                for branch in range(guard.branches)
            ]
            value = self._add(step, bare.becoming(JOIN, guard.selector, *options), outer)
        self._wrapped[ref] = value
        return value

    def _add(self, step: list[ImportedNode], node: ImportedNode, guards: tuple[Guard, ...]) -> Ref:
        name = f"{node.name}:bridge_{next(self._collector.serials)}"
        step.append(self._collector.declare(replace(node, name=name, guards=guards)))
        return Ref(name)
