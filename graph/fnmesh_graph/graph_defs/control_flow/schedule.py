"""Orders the nodes of one level, and groups the guarded ones into conditionals.

Guarded nodes that feed each other belong in one conditional. That is impossible where a path leaves them
and comes back, as from a branch through the loss to the branch's gradient. Then the part that can run
goes first, as a conditional of its own.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.nodes import JOIN, ImportedNode
from fnmesh_protos.errors import invalid


def fork_of(node: ImportedNode) -> tuple[Ref, int] | None:
    """Returns the selector and the number of branches of the outermost conditional that a node is part of."""
    if node.guards:
        return node.guards[0].selector, node.guards[0].branches
    return (node.inputs[0], len(node.inputs) - 1) if node.op == JOIN else None


def schedule(nodes: Sequence[ImportedNode]) -> list[list[ImportedNode]]:
    """Steps in an order that keeps the given one where it can. Each is a plain node or a conditional."""
    return _Scheduler(nodes).run()


class _Scheduler:
    def __init__(self, nodes: Sequence[ImportedNode]) -> None:
        self._nodes = nodes
        self._forks = [fork_of(node) for node in nodes]
        self._leaders = list(range(len(nodes)))
        self._users: list[list[int]] = [[] for _ in nodes]
        self._waiting = [0] * len(nodes)
        positions = {node.name: position for position, node in enumerate(nodes)}
        for user, node in enumerate(nodes):
            for source in (positions[name] for name in node.sources if name in positions):
                self._users[source].append(user)
                self._waiting[user] += 1
                if self._is_inner(source, user):
                    self._leaders[self._group(user)] = self._group(source)
        self._ready = [position for position, count in enumerate(self._waiting) if not count]
        self._open: dict[int, list[int]] = {}
        self._done: set[int] = set()
        self._steps: list[list[ImportedNode]] = []

    def _is_inner(self, source: int, user: int) -> bool:
        return bool(self._nodes[source].guards) and self._forks[source] == self._forks[user]

    def _group(self, position: int) -> int:
        while (leader := self._leaders[position]) != position:
            self._leaders[position] = self._leaders[leader]
            position = self._leaders[leader]
        return position

    def run(self) -> list[list[ImportedNode]]:
        left = Counter(map(self._group, range(len(self._nodes))))
        awaited: list[int] = []  # nodes in open groups that something outside waits for
        while self._ready or awaited:
            if not self._ready:
                if (position := heapq.heappop(awaited)) not in self._done:
                    self._close(self._group(position))
                continue
            position = heapq.heappop(self._ready)
            group = self._group(position)
            self._open.setdefault(group, []).append(position)
            left[group] -= 1
            if not left[group]:
                self._close(group)
                continue
            for user in self._users[position]:
                if self._is_inner(position, user):
                    self._release(user)
                else:
                    heapq.heappush(awaited, position)
        for position, count in enumerate(self._waiting):
            if count:
                raise invalid("a loop needs its own result; give each loop its own frame_name").at(
                    node=self._nodes[position].name
                )
        return self._steps

    def _close(self, group: int) -> None:
        members = self._open.pop(group)
        self._done.update(members)
        self._steps.append([self._nodes[position] for position in members])
        for position in members:
            for user in self._users[position]:
                if not self._is_inner(position, user):
                    self._release(user)

    def _release(self, position: int) -> None:
        self._waiting[position] -= 1
        if not self._waiting[position]:
            heapq.heappush(self._ready, position)
