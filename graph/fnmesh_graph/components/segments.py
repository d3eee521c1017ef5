"""Divides a component into segments, which are ordinary functions, and the flow nodes between them.

The client has lowered every loop and branch to the flow nodes of TensorFlow 1, and has added a Send or a
Recv wherever an edge leaves the device. A node's *frontier* is the set of flow nodes that it follows from
with no other flow node in between. Nodes with one frontier can start at the same moment and are dead under
the same conditions, so running them as one segment cannot deadlock. A loop that neither sends nor receives
becomes a While op again, inside a segment.
"""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from fnmesh_graph import limits, ops, ordering
from fnmesh_graph.components.private_ops import with_public_ops
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs import calls, conversion
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import ARG, ImportedNode, typed, unique
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary

SEGMENT = "_Segment"
SWITCHES = frozenset({"Switch", "_SwitchN"})
TRANSFERS = frozenset({"Send", "Recv"})
FLOW_OPS = SWITCHES | TRANSFERS | {"Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger"}
# They cost nothing, so they can wait for the one segment that uses them.
_DEFERRABLE = ops.FREE - {"AssignVariableOp"}

# The names of the loops around a node, the outermost first.
Frame: TypeAlias = tuple[str, ...]


class Segmented(NamedTuple):
    """A component whose nodes are its arguments, flow nodes, and segments, each named as its function."""

    args: Sequence[ImportedNode]
    nodes: Sequence[ImportedNode]
    results: Sequence[Ref]
    functions: Sequence[FunctionDef]  # the segments, and all that they call
    enters: Mapping[Frame, Sequence[ImportedNode]]  # of each loop that is left
    exits: Mapping[Frame, Sequence[ImportedNode]]


def segment(component: FunctionDef, callees: Iterable[FunctionDef]) -> Segmented:
    if (count := len(component.node_def)) > limits.MAX_NODES:
        raise exhausted(f"the function has {count} nodes; the limit is {limits.MAX_NODES}")
    function, library = with_public_ops(component), FunctionDefLibrary(function=map(with_public_ops, callees))
    for node in function.node_def:
        node.ClearField("device")  # it is that of the component
        if node.op == "Send":
            function.control_ret[node.name] = node.name
    catalog = Catalog(library, container="", prefix="", clear_devices=False)
    cut = calls.read(function, catalog)
    frames = _frames(cut.nodes)
    if loops := _local_loops(cut.nodes, frames):
        # The optimizer may have left a loop in a form that no While op has. It then runs step by step.
        with contextlib.suppress(Error):
            return _Segmenter(function, cut, catalog, frames, loops).finish(library.function)
    return _Segmenter(function, cut, catalog, frames, {}).finish(library.function)


def _frames(nodes: Sequence[ImportedNode]) -> dict[str, Frame]:
    """Returns the loop of each node. An Enter and an Exit count as inside theirs."""
    inside: dict[str, Frame] = {}
    after: dict[str, Frame] = {}
    for node in nodes:
        frame = max((after.get(name, ()) for name in node.sources), key=len, default=())
        if node.op == "Enter":
            frame = (*frame, frame_name(node))
        if len(frame) > limits.MAX_NESTING or (not frame and node.op in ("Exit", "NextIteration")):
            raise invalid("the node lies in no loop, or in too many").at(node=node.name)
        inside[node.name], after[node.name] = frame, frame[:-1] if node.op == "Exit" else frame
    return inside


def frame_name(enter: ImportedNode) -> str:
    return enter.attrs["frame_name"].s.decode(errors="replace") if "frame_name" in enter.attrs else ""


def _local_loops(nodes: Sequence[ImportedNode], frames: Mapping[str, Frame]) -> dict[str, Frame]:
    """Maps each node of a loop that neither sends nor receives to the outermost such loop."""
    shared = {
        frames[node.name][:depth]
        for node in nodes
        if node.op in TRANSFERS
        for depth in range(len(frames[node.name]) + 1)
    } | {()}
    return {
        name: next(frame[:depth] for depth in range(len(frame) + 1) if frame[:depth] not in shared)
        for name, frame in frames.items()
        if frame not in shared
    }


class _Segmenter:
    def __init__(
        self,
        function: FunctionDef,
        cut: Cut,
        catalog: Catalog,
        frames: Mapping[str, Frame],
        loops: Mapping[str, Frame],
    ) -> None:
        self._name = function.signature.name
        self._cut = cut
        self._catalog = catalog
        self._frames = frames
        self._loops = loops
        self._nodes = {node.name: node for node in (*cut.args, *cut.nodes)}
        self._flow = [node for node in cut.nodes if node.op in FLOW_OPS and node.name not in loops]
        outside = {node.name for node in (*cut.args, *self._flow)}
        self._constants: dict[str, ImportedNode] = {}
        self._work = [self._with_own_constants(node) for node in cut.nodes if node.name not in outside]
        self._homes = self._frontiers()
        self._defer()

    def finish(self, callees: Sequence[FunctionDef]) -> Segmented:
        members: dict[int, list[ImportedNode]] = defaultdict(list)
        for node in self._work:
            if node.name in self._homes:
                members[self._homes[node.name]].append(node)
        names = {home: f"{self._name}/segment_{i}" for i, home in enumerate(members)}
        owners = {name: names[home] for name, home in self._homes.items()}
        users = [*self._flow, *(node for nodes in members.values() for node in nodes)]
        outputs: dict[str, dict[Ref, Ref]] = defaultdict(dict)
        targets: dict[str, list[str]] = defaultdict(list)
        for user in (*users, ImportedNode("", "", tuple(self._cut.results), tuple(self._cut.targets))):
            for ref in user.inputs:
                if (owner := owners.get(ref.name)) not in (None, owners.get(user.name)):
                    outputs[owner].setdefault(ref, Ref(owner, len(outputs[owner])))
            for name in user.after:
                if (owner := owners.get(name)) not in (None, owners.get(user.name)):
                    targets[owner].append(name)
        moved = {ref: new for own in outputs.values() for ref, new in own.items()}
        nodes, functions = list(self._flow), list(callees)
        for home, name in names.items():
            node, made = self._function(name, members[home], list(outputs[name]), targets[name])
            nodes.append(node)
            functions += made
        nodes = [
            replace(
                node,
                inputs=tuple(moved.get(ref, ref) for ref in node.inputs),
                after=unique(owners.get(name, name) for name in node.after),
            )
            for node in nodes
        ]
        results = [moved.get(ref, ref) for ref in self._cut.results]
        return Segmented(
            self._cut.args, nodes, results, functions, self._by_loop("Enter"), self._by_loop("Exit")
        )

    def _by_loop(self, op: str) -> dict[Frame, list[ImportedNode]]:
        found = defaultdict(list)
        for node in self._flow:
            if node.op == op:
                found[self._frames[node.name]].append(node)
        return dict(found)

    def _with_own_constants(self, node: ImportedNode) -> ImportedNode:
        """Has a node use copies of its constants, which every segment holds itself, so that they fold."""
        if node.name in self._loops and node.op != "Enter":
            return node
        inputs, after = list(node.inputs), list(node.after)
        for slot, ref in enumerate(node.inputs):
            if (source := self._nodes[ref.name]).op == "Const" and ref.name not in self._loops:
                inputs[slot] = Ref(f"{ref.name}:copy")
                self._constants[inputs[slot].name] = replace(source, name=inputs[slot].name, after=())
                after += source.after
        return replace(node, inputs=tuple(inputs), after=unique(after))

    def _frontiers(self) -> dict[str, int]:
        """Returns the frontier of each node, as a set of bits. A whole loop has one."""
        groups: dict[str | Frame, list[ImportedNode]] = defaultdict(list)
        for node in self._work:
            groups[self._loops.get(node.name, node.name)].append(node)
        members = list(groups.values())
        numbers = {node.name: number for number, nodes in enumerate(members) for node in nodes}
        sources = [
            [numbers[name] for node in nodes for name in node.sources if numbers.get(name, own) != own]
            for own, nodes in enumerate(members)
        ]
        try:
            order = ordering.topological(sources)
        except ordering.Cycle:
            raise invalid("a loop needs its own result") from None
        flow = {node.name for node in self._flow}
        bits: dict[Hashable, int] = {}
        frontiers = [0] * len(members)
        for number in order:
            for source in sources[number]:
                frontiers[number] |= frontiers[source]
            for node in members[number]:
                for ref in (*node.inputs, *(Ref(name, -1) for name in node.after)):
                    for event in self._events(ref) if ref.name in flow else ():
                        frontiers[number] |= 1 << bits.setdefault(event, len(bits))
        return {name: frontiers[number] for name, number in numbers.items()}

    def _events(self, ref: Ref) -> list[Hashable]:
        """Returns what the output of a flow node adds to a frontier.

        The variables of a loop count as one, since none of them waits for anything in its own iteration.
        """
        node, frame = self._nodes[ref.name], self._frames[ref.name]
        if self._is_loop_variable(node) or (node.op == "Enter" and node.flag("is_constant")):
            return [frame]
        if node.op not in SWITCHES:
            return [ref.name]
        value, selector = (self._nodes[source.name] for source in node.inputs)
        is_loop_switch = self._is_loop_variable(value) and selector.op in ("LoopCond", "Recv")
        return [frame, (frame, node.inputs[1], ref.output)] if is_loop_switch else [ref]

    def _is_loop_variable(self, node: ImportedNode) -> bool:
        # The client adds a loop that only counts steps, which is alive even where the real one is dead.
        is_real_merge = node.op == "Merge" and not node.name.startswith("_cloop")
        return is_real_merge and any(self._nodes[ref.name].op == "NextIteration" for ref in node.inputs)

    def _defer(self) -> None:
        """Moves each free node into the one segment that uses it, and drops the constants that none uses."""
        users: dict[str, set[int | None]] = defaultdict(set)
        for name in (*self._cut.roots, *(name for node in self._flow for name in node.sources)):
            users[name].add(None)
        for node in reversed(self._work):
            wanted = users[node.name]
            if node.name not in self._loops and node.op in _DEFERRABLE:
                if not wanted:
                    del self._homes[node.name]
                    continue
                if len(wanted) == 1 and (home := next(iter(wanted))) is not None:
                    self._homes[node.name] = home
            for name in node.sources:
                users[name].add(self._homes[node.name])

    def _function(
        self, name: str, nodes: Sequence[ImportedNode], results: Sequence[Ref], targets: Sequence[str]
    ) -> tuple[ImportedNode, list[FunctionDef]]:
        """Returns the node that stands for a segment, and the segment's function after its loops' bodies."""
        used = unique(ref.name for node in nodes for ref in node.inputs if ref.name in self._constants)
        own = {*used, *(node.name for node in nodes)}
        inputs = dict.fromkeys(ref for node in nodes for ref in node.inputs if ref.name not in own)
        args = {ref: self._argument(ref) for ref in inputs}
        inner = [
            replace(
                node,
                inputs=tuple(args[ref].output if ref in args else ref for ref in node.inputs),
                after=tuple(source for source in node.after if source in own),
            )
            for node in nodes
        ]
        constants = [self._constants[constant] for constant in used]
        cut = Cut(list(args.values()), [*constants, *inner], results, targets)
        after = tuple(source for node in nodes for source in node.after if source not in own)
        return ImportedNode(name, SEGMENT, tuple(inputs), after), conversion.convert(name, cut, self._catalog)

    def _argument(self, ref: Ref) -> ImportedNode:
        dtype = self._catalog.outputs(self._nodes[ref.name])[ref.output].dtype
        return ImportedNode(f"{ref.name}:{ref.output}", ARG, attrs={"T": typed(dtype)})
