"""Works out in which loop and under which conditions each node runs.

TensorFlow 1 marks the outputs of a Switch as dead or alive, and deadness spreads along edges until a
Merge. Here that becomes each node's `frame` and `guards`. The ops that only hand a value on (Identity,
Switch, Enter, Exit, NextIteration) then vanish: their users take the value from its source, and wait for
whatever the vanished nodes waited for. A Merge becomes a JOIN or a CARRIED, and an Exit a FINAL.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph import limits
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import (
    CARRIED,
    FINAL,
    JOIN,
    RECORDED_SHAPES,
    SWITCHES,
    Guard,
    ImportedNode,
    branch_count,
    int32,
    unique,
)
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.errors import Error, exhausted, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue


class Region(NamedTuple):
    frame: str = ""
    guards: tuple[Guard, ...] = ()


_TOP = Region()


class _Value(NamedTuple):
    ref: Ref
    region: Region
    after: tuple[str, ...] = ()  # what a user must wait for, besides the tensor


def irregular(cause: str) -> Error:
    return unimplemented(
        f"{cause}; build control flow with tf.cond and tf.while_loop, and feed no tensor inside them"
    )


def assign_regions(cut: Cut, catalog: Catalog) -> tuple[Cut, dict[str, Region]]:
    """Returns the cut without relays, and the region around each loop, outer loops first."""
    walk = _Walk(cut, catalog)
    for node in cut.nodes:
        try:
            walk.visit(node)
        except Error as error:
            raise error.at(node=node.name) from None
    return walk.finish(), walk.loops


def _innermost(regions: Iterable[Region]) -> Region:
    """Returns where a node runs, given where its inputs are alive."""
    inner = _TOP
    for region in regions:
        if region in (_TOP, inner):
            continue
        if inner != _TOP and inner.frame != region.frame:
            raise invalid("the inputs belong to different loops; pass values through Enter and Exit")
        shorter, longer = sorted((inner.guards, region.guards), key=len)
        if longer[: len(shorter)] != shorter:
            raise irregular("the inputs come from branches of which neither lies within the other")
        inner = Region(region.frame, longer)
    return inner


class _Walk:
    def __init__(self, cut: Cut, catalog: Catalog) -> None:
        self._cut = cut
        self._catalog = catalog
        self._written = {node.name: node for node in cut.nodes}
        self._used = {*cut.results, *(ref for node in cut.nodes for ref in node.inputs)}
        self._nodes: dict[str, ImportedNode] = {}
        self._regions = {arg.name: _TOP for arg in cut.args}
        self._relayed: dict[Ref, _Value] = {}
        self._stand_ins: dict[str, tuple[str, ...]] = {}  # for a control edge from a vanished node
        self._back_edges: dict[str, Ref] = {}
        self.loops: dict[str, Region] = {}

    def visit(self, node: ImportedNode) -> None:
        if node.op == "Merge":
            self._merge(node)
            return
        if node.op == "ControlTrigger":
            # It runs even if its inputs are dead.
            region = _innermost(self._outside_branches(self._regions[name]) for name in node.after)
            self._add(replace(node, op="NoOp"), region, self._waits(node, []))
            return
        inputs = [self._operand(ref) for ref in node.inputs]
        region = _innermost(
            [*(value.region for value in inputs), *map(self._regions.__getitem__, node.after)]
        )
        after = self._waits(node, inputs)
        if node.op in SWITCHES:
            self._switch(node, inputs, region, after)
        elif node.op == "Enter":
            self._enter(node, inputs[0], region, after)
        elif node.op == "Exit":
            self._exit(node, inputs[0], region, after)
        elif node.op in ("Identity", "NextIteration"):
            self._relay(node, inputs[0].ref, region, after)
        else:
            self._add(replace(node, inputs=tuple(value.ref for value in inputs)), region, after)

    def finish(self) -> Cut:
        for name, ref in self._back_edges.items():
            variable, value = self._nodes[name], self._value(ref)
            if value.region != self._outside_branches(value.region) or value.region.frame != variable.frame:
                raise irregular("the next value of a loop variable is not made in every iteration").at(
                    node=name
                )
            self._nodes[name] = replace(
                variable, inputs=(*variable.inputs, value.ref), after=variable.after + value.after
            )
        results = [self._value(ref) for ref in self._cut.results]
        for ref, value in zip(self._cut.results, results):
            if value.region != _TOP:
                raise _enclosed(ref.name, "loop" if value.region.frame else "branch")
        for name in self._cut.targets:
            if self._regions[name].frame:
                raise _enclosed(name, "loop")
        targets = self._waits(ImportedNode("", "NoOp", after=tuple(self._cut.targets)), results)
        return Cut(self._cut.args, list(self._nodes.values()), [value.ref for value in results], targets)

    def _value(self, ref: Ref) -> _Value:
        return self._relayed.get(ref) or _Value(ref, self._regions[ref.name])

    def _operand(self, ref: Ref) -> _Value:
        source = self._written.get(ref.name)
        if source and (
            source.op == "NextIteration" or (source.op == "Enter" and not source.flag("is_constant"))
        ):
            raise irregular(
                f"{ref.name!r} gives a value to a loop variable, so only that one's Merge may use it"
            )
        return self._value(ref)

    def _waits(self, node: ImportedNode, inputs: Sequence[_Value]) -> tuple[str, ...]:
        own = (name for source in node.after for name in self._stand_ins.get(source, (source,)))
        return unique([*own, *(name for value in inputs for name in value.after)])

    def _add(self, node: ImportedNode, region: Region, after: tuple[str, ...]) -> _Value:
        self._nodes[node.name] = replace(node, after=after, frame=region.frame, guards=region.guards)
        self._regions[node.name] = region
        return _Value(node.output, region)

    def _relay(self, node: ImportedNode, ref: Ref, region: Region, after: tuple[str, ...]) -> _Value:
        if len(after) > 1:
            # One node stands for them, or they would pile up along a chain.
            after = (self._add(ImportedNode(f"{node.name}:after", "NoOp"), region, after).ref.name,)
        self._regions[node.name] = region
        self._stand_ins[node.name] = (ref.name, *after)
        self._relayed[node.output] = value = _Value(ref, region, after)
        return value

    def _op(self, ref: Ref) -> str:
        return self._nodes[ref.name].op if ref.name in self._nodes else ""

    def _outside_branches(self, region: Region) -> Region:
        in_body = region.guards and self._op(region.guards[0].selector) == "LoopCond"
        return Region(region.frame, region.guards[:1] if in_body else ())

    def _settled(self, frame: str) -> dict[Ref, int]:
        """Returns the branches that a loop lies within.

        Its gradient switches on them again, and never merges.
        """
        settled: dict[Ref, int] = {}
        for _ in range(limits.MAX_NESTING):
            if not frame:
                return settled
            frame, guards = self.loops[frame]
            settled.update((guard.selector, guard.branch) for guard in guards)
        raise exhausted(f"loops are nested more than {limits.MAX_NESTING} deep")

    def _possible(self, options: Sequence[_Value]) -> dict[int, _Value]:
        """Returns a Merge's inputs by position, without those that the branches around its loop rule out."""
        settled = self._settled(options[0].region.frame)
        conflicts = [
            sum(settled.get(guard.selector, guard.branch) != guard.branch for guard in option.region.guards)
            for option in options
        ]
        fewest = min(conflicts)
        return {i: option for i, option in enumerate(options) if conflicts[i] == fewest}

    def _switch(
        self, node: ImportedNode, inputs: Sequence[_Value], region: Region, after: tuple[str, ...]
    ) -> None:
        if len(region.guards) >= limits.MAX_NESTING:
            raise exhausted(f"branches are nested more than {limits.MAX_NESTING} deep")
        value, selector = self._relay(node, inputs[0].ref, region, after), inputs[1].ref
        count = branch_count(node)
        settled = self._settled(region.frame)
        for branch in range(count):
            guards = () if settled.get(selector) == branch else (Guard(selector, branch, count),)
            inside = Region(region.frame, region.guards + guards)
            self._relayed[Ref(node.name, branch)] = value._replace(region=inside)

    def _enter(self, node: ImportedNode, value: _Value, region: Region, after: tuple[str, ...]) -> None:
        frame = self._catalog.attr(node, "frame_name").s.decode(errors="replace")
        if not frame or frame == region.frame:
            raise invalid("a loop needs a frame_name that differs from that of the loop around it")
        around = self.loops.setdefault(frame, region)
        if around.frame != region.frame and region != _TOP:
            raise invalid(f"two loops have the frame_name {frame!r}; give each its own")
        self.loops[frame] = _innermost([around, region])
        self._relayed[node.output] = self._relay(node, value.ref, region, after)._replace(
            region=Region(frame)
        )
        self._regions[node.name] = Region(frame)

    def _exit(self, node: ImportedNode, value: _Value, region: Region, after: tuple[str, ...]) -> None:
        guards = region.guards
        is_last = len(guards) == 1 and guards[0].branch == 0 and self._op(guards[0].selector) == "LoopCond"
        if not (
            is_last and self._op(value.ref) == CARRIED and self._nodes[value.ref.name].frame == region.frame
        ):
            raise irregular("an Exit must take a loop variable from the false output of its Switch")
        self._add(node.becoming(FINAL, value.ref, guards[0].selector), self.loops[region.frame], after)

    def _merge(self, node: ImportedNode) -> None:
        ops = [source.op if (source := self._written.get(ref.name)) else "" for ref in node.inputs]
        if "NextIteration" in ops:
            if sorted(ops) != ["Enter", "NextIteration"] or Ref(node.name, 1) in self._used:
                raise irregular(
                    "a loop's Merge must join one Enter and one NextIteration, and give only its value"
                )
            first = self._value(node.inputs[ops.index("Enter")])
            self._back_edges[node.name] = node.inputs[ops.index("NextIteration")]
            shapes = {RECORDED_SHAPES: AttrValue(list={"shape": [node.recorded_shape()]})}
            self._add(node.becoming(CARRIED, first.ref, **shapes), first.region, self._waits(node, [first]))
            return
        if not node.inputs:
            raise invalid("a Merge needs at least one input")
        possible = self._possible([self._operand(ref) for ref in node.inputs])
        options = list(possible.values())
        # A Merge waits for its control inputs, but their being dead does not kill it.
        after = self._waits(node, [])
        value = self._join(f"{node.name}:value", options, after)
        value = self._relay(
            node, value.ref, value.region, unique(after + value.after) if value in options else ()
        )
        if Ref(node.name, 1) in self._used:
            positions = [
                self._add(node.constant(f"position_{i}", int32(i)), option.region, ())
                for i, option in possible.items()
            ]
            index = self._join(f"{node.name}:index", positions, ())
            self._relayed[Ref(node.name, 1)] = index._replace(after=self._stand_ins[node.name])

    def _join(self, name: str, options: Sequence[_Value], after: tuple[str, ...]) -> _Value:
        """Returns the one option that is alive."""
        regions = {option.region for option in options}
        if len(regions) == 1:
            return options[0]
        levels = zip(*(region.guards for region in regions))
        depth, forks = next(
            ((d, set(level)) for d, level in enumerate(levels) if len(set(level)) > 1), (0, set())
        )
        frame, guards = options[0].region
        if not forks or any(region.frame != frame for region in regions):
            raise irregular("more than one input of the Merge can be alive")
        selector, _, count = guards[depth]
        if forks != {Guard(selector, branch, count) for branch in range(count)}:
            raise irregular("the inputs of the Merge do not come from all the branches of one condition")
        groups: list[list[_Value]] = [[] for _ in range(count)]
        for option in options:
            groups[option.region.guards[depth].branch].append(option)
        chosen = [self._join(f"{name}_{branch}", group, ()) for branch, group in enumerate(groups)]
        if any(len(value.region.guards) > depth + 1 for value in chosen):
            raise irregular("under some conditions no input of the Merge is alive")
        join = ImportedNode(name, JOIN, (selector, *(value.ref for value in chosen)))
        return self._add(join, Region(frame, guards[:depth]), unique(after + self._waits(join, chosen)))


def _enclosed(name: str, kind: str) -> Error:
    return invalid(
        f"{name!r} lies inside a {kind}, so it cannot be fetched; name a result of the whole {kind}"
    )
