"""A plan in a few dozen groups of nodes, however many it has.

The groups start as the stages of each device, and the large ones are split by name scope for as long as there
is room. No two groups depend on each other, so they can be listed and drawn in an order in which they run.
"""

import graphlib
import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fnmesh_graph import ops
from fnmesh_protos.v1 import mesh_pb2

# A plan with no more nodes than this shows each by itself.
_FEW_NODES = 24
_MAX_GROUPS = 40
# A group is worth splitting if it has more than this share of the nodes.
_LARGE_SHARE = 0.08
_TELLING = re.compile(r"Conv|MatMul|Einsum|Gather|Scatter|Apply|Pool|Softmax|Lookup|While|Case")
_PLUMBING = {"ReadVariableOp", "Identity", "Cast", "Reshape", "Shape", "NoOp"}
_WORD = re.compile(r"[^/_]*[/_]")
_MAX_WORDS = 64
_HOLDERS = (ops.WHILE, ops.CASE, ops.CALL)


class Input(NamedTuple):
    source: "DrawnNode"
    output: int | None  # None from a loop, a branch or a call to the first nodes of its body
    size: int  # negative if unknown


@dataclass(eq=False)
class DrawnNode:
    name: str
    op: str
    device: str
    reason: str
    position: int
    inputs: list[Input]  # without arguments and constants
    scope: list[str]  # in words, since Keras nests its layers with underscores: `conv2_block1_conv/`


@dataclass(eq=False)
class Group:
    nodes: list[DrawnNode]  # all on one device
    name: str

    @property
    def device(self) -> str:
        return self.nodes[0].device

    def main_ops(self) -> list[tuple[str, int]]:
        """Returns the group's ops with their counts: first those that tell most about it, and then the
        commonest.
        """
        counts = Counter(node.op for node in self.nodes).most_common()
        return sorted(counts, key=lambda item: (not _TELLING.search(item[0]), item[0] in _PLUMBING))

    def main_reason(self) -> str:
        (reason, _), *others = Counter(node.reason for node in self.nodes).most_common()
        return f"mostly: {reason}" if others else reason


@dataclass(eq=False)
class Edge:
    source: Group
    target: Group
    tensors: dict[tuple[str, int], int] = field(default_factory=dict)  # sizes, by node and output

    @property
    def sizes(self) -> list[int]:
        return list(self.tensors.values())

    @property
    def is_transfer(self) -> bool:
        ends = {self.source.device, self.target.device}
        return len(ends) == 2 and all(ends) and bool(self.tensors)


class Overview:
    def __init__(self, plan: mesh_pb2.Plan) -> None:
        self.function = plan.function
        self.nodes = _read(plan)
        self.is_grouped = len(self.nodes) > _FEW_NODES
        self.scope = _outer_scope(self.nodes)  # what the groups' names leave out
        parts = _refine(_stages(self.nodes)) if self.is_grouped else [[node] for node in self.nodes]
        self.groups = [Group(part, _name(part, self.scope)) for part in parts]
        self.edges = _edges(self.groups)
        self.devices = sorted({node.device for node in self.nodes}, key=_numerically)


def _read(plan: mesh_pb2.Plan) -> list[DrawnNode]:
    """Constants are left out, since each device that uses one has its own copy."""
    nodes: list[DrawnNode] = []
    by_name: dict[str, DrawnNode] = {}
    for given in plan.nodes:
        if given.op == "Const":
            continue
        outputs = itertools.chain(given.input_outputs, itertools.repeat(0))
        sizes = itertools.chain(given.input_bytes, itertools.repeat(-1))
        inputs = [
            Input(by_name[name], output, size)
            for name, output, size in zip(given.inputs, outputs, sizes)
            if name in by_name
        ]
        scope = _WORD.findall(given.name[: given.name.rfind("/") + 1])[:_MAX_WORDS]
        if not inputs:
            around = (by_name.get(outer[:-1]) for outer in itertools.accumulate(scope))
            inputs = [Input(node, None, -1) for node in around if node and node.op in _HOLDERS][-1:]
        node = DrawnNode(given.name, given.op, given.device, given.reason, len(nodes), inputs, scope)
        nodes.append(node)
        by_name[node.name] = node
    # TensorFlow gives each read a scope of its own, which says less than that of its first user.
    for node in reversed(nodes):
        for source, *_ in node.inputs:
            if source.op == "ReadVariableOp" and source.device == node.device:
                source.scope = node.scope
    return nodes


def _stages(nodes: Sequence[DrawnNode]) -> list[list[DrawnNode]]:
    """Groups the nodes by device, and by the greatest number of crossings before each."""
    levels: dict[DrawnNode, int] = {}
    users = defaultdict(list)
    for node in nodes:
        levels[node] = max((levels[s] + (s.device != node.device) for s, *_ in node.inputs), default=0)
        for source, *_ in node.inputs:
            users[source].append(node)
    # What waits for no other device, such as reading a weight, is shown with the first node that uses it.
    for node in reversed(nodes):
        if not levels[node]:
            levels[node] = min((levels[u] if u.device == node.device else 0 for u in users[node]), default=0)
    stages = defaultdict(list)
    for node in nodes:
        stages[levels[node], _numerically(node.device)].append(node)
    return [stages[key] for key in sorted(stages)]


def _refine(parts: list[list[DrawnNode]]) -> list[list[DrawnNode]]:
    large = _LARGE_SHARE * sum(map(len, parts))
    waiting = [part for part in parts if len(part) > large]
    while waiting:
        waiting.sort(key=len)
        part = waiting.pop()
        if len(pieces := _split(part, _MAX_GROUPS - len(parts) + 1)) > 1:
            position = parts.index(part)
            parts[position : position + 1] = pieces
            waiting += (piece for piece in pieces if len(piece) > large)
    return parts


def _split(nodes: list[DrawnNode], room: int) -> list[list[DrawnNode]]:
    """Splits nodes by the first word in which their scopes differ.

    Neighbours that have no such word stay together.
    """
    depth = len(_shared_scope(nodes))
    scopes = defaultdict(list)
    for node in nodes:
        scopes[node.scope[depth] if len(node.scope) > depth else node].append(node)
    named = [part for key, part in scopes.items() if isinstance(key, str) and len(part) > 1]
    if not 0 < len(named) <= room:
        return [nodes]
    pieces = []
    for is_loose, run in itertools.groupby(_in_order(list(scopes.values())), lambda part: len(part) == 1):
        parts = list(run)
        pieces += [_joined(parts)] if is_loose else parts
    return pieces if len(pieces) <= room else [nodes]


def _in_order(parts: list[list[DrawnNode]]) -> list[list[DrawnNode]]:
    """Returns each part after those that it depends on. Parts that depend on each other become one."""
    while True:
        index = {node: i for i, part in enumerate(parts) for node in part}
        sorter = graphlib.TopologicalSorter(
            {
                i: {index.get(s, i) for node in part for s, *_ in node.inputs} - {i}
                for i, part in enumerate(parts)
            }
        )
        try:
            sorter.prepare()
            break
        except graphlib.CycleError as error:
            cycle = set(error.args[1])
        parts = [_joined(parts[i] for i in cycle), *(p for i, p in enumerate(parts) if i not in cycle)]
    ordered: list[list[DrawnNode]] = []
    ready: list[tuple[bool, int, int]] = []
    while sorter.is_active():
        for i in sorter.get_ready():
            # Single nodes go last, so that as many as possible come together.
            heapq.heappush(ready, (len(parts[i]) == 1, parts[i][-1].position, i))
        *_, first = heapq.heappop(ready)
        ordered.append(parts[first])
        sorter.done(first)
    return ordered


def _joined(parts: Iterable[list[DrawnNode]]) -> list[DrawnNode]:
    return sorted(itertools.chain(*parts), key=lambda node: node.position)


def _shared_scope(nodes: Sequence[DrawnNode]) -> Sequence[str]:
    columns = zip(*(node.scope for node in nodes))
    return [words[0] for words in itertools.takewhile(lambda words: len(set(words)) == 1, columns)]


def _outer_scope(nodes: Sequence[DrawnNode]) -> str:
    """Returns the name scope that nearly all the nodes are in."""
    outer = ""
    for _ in range(_MAX_WORDS):
        inner = (node.name[len(outer) :].partition("/") for node in nodes if node.name.startswith(outer))
        commonest = Counter(scope + slash for scope, slash, _ in inner if slash).most_common(1)
        if not commonest or commonest[0][1] < 0.9 * len(nodes):
            break
        outer += commonest[0][0]
    return outer


def _name(nodes: Sequence[DrawnNode], outer: str) -> str:
    if len(nodes) == 1:
        return nodes[0].name.removeprefix(outer)
    if not outer.startswith(scope := "".join(_shared_scope(nodes))):
        return (scope[:-1] if scope.endswith("/") else f"{scope}*").removeprefix(outer)
    first, last = (node.name.removeprefix(outer).partition("/")[0] for node in (nodes[0], nodes[-1]))
    return first if first == last else f"{first} … {last}"


def _edges(groups: Sequence[Group]) -> list[Edge]:
    group_of = {node: group for group in groups for node in group.nodes}
    edges: dict[tuple[Group, Group], Edge] = {}
    for node, group in group_of.items():
        for source, output, size in node.inputs:
            if (ends := (group_of[source], group))[0] is not group:
                edge = edges.setdefault(ends, Edge(*ends))
                if output is not None:
                    edge.tensors[source.name, output] = size
    return list(edges.values())


def _numerically(device: str) -> tuple[tuple[int, ...], str]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", device))), device
