"""Moves the nodes of each frame into the condition and the body of a While op."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs import selection
from fnmesh_graph.graph_defs.collector import FunctionCollector, captures
from fnmesh_graph.graph_defs.control_flow.branches import lower_branches
from fnmesh_graph.graph_defs.control_flow.regions import Region, irregular
from fnmesh_graph.graph_defs.nodes import CARRIED, FINAL, Guard, ImportedNode, type_list, unique
from fnmesh_graph.signatures import RESOURCE_READERS
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import TensorShapeProto

# Stateful ops that may run once more than they were meant to.
_REPEATABLE = RESOURCE_READERS | {"VarHandleOp"}


class _Loop(NamedTuple):
    node: ImportedNode
    slot: int  # of one variable


def lower_loops(
    nodes: Sequence[ImportedNode], around: Mapping[str, Region], collector: FunctionCollector
) -> list[ImportedNode]:
    """Returns the nodes outside all loops. A FINAL becomes an Identity of the same name."""
    frames: dict[str, list[ImportedNode]] = {}
    for node in nodes:
        frames.setdefault(node.frame, []).append(node)
    loops: dict[str, _Loop] = {}  # by variable
    for frame in reversed(list(around)):
        if frame in frames:
            members = list(_with_loops(frames[frame], loops, collector))
            variables = [node for node in members if node.op == CARRIED]
            loop = _loop(frame, members, variables, collector)
            loop = replace(loop, frame=around[frame].frame, guards=around[frame].guards)
            loops.update((variable.name, _Loop(loop, slot)) for slot, variable in enumerate(variables))
    return list(_with_loops(frames.get("", []), loops, collector))


def _with_loops(
    nodes: Sequence[ImportedNode], loops: Mapping[str, _Loop], collector: FunctionCollector
) -> Iterator[ImportedNode]:
    placed = set()
    for node in nodes:
        if node.op != FINAL:
            yield node
            continue
        loop, slot = loops[node.inputs[0].name]
        if node.guards != loop.guards:
            raise irregular("the inputs of the loop come from different branches").at(node=node.name)
        if loop.name not in placed:
            placed.add(loop.name)
            yield loop
        yield replace(collector.identity(node, Ref(loop.name, slot)), after=node.after)


def _loop(
    frame: str,
    members: Sequence[ImportedNode],
    variables: Sequence[ImportedNode],
    collector: FunctionCollector,
) -> ImportedNode:
    conditions = [node for node in members if node.op == "LoopCond"]
    if len(conditions) != 1 or conditions[0].guards:
        raise irregular(f"the loop {frame!r} must have one LoopCond, outside any branch")
    (condition,) = conditions
    head: dict[str, ImportedNode] = {}
    body = []
    for node in members:
        if node.guards[:1] == (Guard(condition.output, 1, 2),):
            body.append(replace(node, guards=node.guards[1:]))
        elif any(guard.selector == condition.output for guard in node.guards):
            raise irregular("only an Exit may follow the false output of a loop's Switch").at(node=node.name)
        elif node.op != CARRIED:
            head[node.name] = collector.identity(node, *node.inputs) if node is condition else node
    updates = [variable.inputs[1] for variable in variables]
    repeated = _repeated(head, captures(body, updates), collector)
    tested = selection.reach([condition.name, *(name for name in head if name not in repeated)], head.get)
    test = lower_branches([node for name, node in head.items() if name in tested], collector)
    step = lower_branches([*(node for name, node in head.items() if name in repeated), *body], collector)

    carried = [variable.output for variable in variables]
    args = list(dict.fromkeys([*carried, *captures(test, []), *captures(step, updates)]))
    constants = args[len(carried) :]
    attrs = {
        "T": type_list(collector.dtypes[ref] for ref in args),
        "cond": AttrValue(func=collector.body("condition", args, test, [condition.output])),
        "body": AttrValue(func=collector.body("body", args, step, [*updates, *constants])),
    }
    shapes = [variable.recorded_shape() for variable in variables]
    if not all(shape.unknown_rank for shape in shapes):
        shapes += [TensorShapeProto(unknown_rank=True)] * len(constants)
        attrs["output_shapes"] = AttrValue(list={"shape": shapes})
    own = {node.name for node in members}
    after = unique(name for node in members for name in node.after if name not in own)
    inputs = (*(variable.inputs[0] for variable in variables), *constants)
    return collector.declare(ImportedNode(f"{condition.name}:While", "While", inputs, after, attrs))


def _repeated(
    head: Mapping[str, ImportedNode], wanted: Sequence[Ref], collector: FunctionCollector
) -> set[str]:
    """Returns the nodes before the loop's test whose values the body uses, and so computes again."""

    def find(name: str) -> ImportedNode | None:
        return replace(head[name], after=()) if name in head else None

    repeated = selection.reach([ref.name for ref in wanted], find)
    for node in repeated.values():
        is_op = collector.catalog.knows(node.op)
        if is_op and collector.catalog.signature(node).is_stateful and node.op not in _REPEATABLE:
            cause = f"the body of a loop uses the result of a {node.op} in its condition"
            raise irregular(cause).at(node=node.name)
    return set(repeated)
