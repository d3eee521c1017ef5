"""The ONNX graph under construction: its nodes, and the scopes that its loops and branches open."""

import itertools
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


class NoFormError(Exception):
    """A node cannot be written in ONNX, and so runs between pieces. The message says why."""


@dataclass(eq=False)
class OnnxScope:
    """The main graph, the body of a loop, or a branch."""

    parent: "OnnxScope | None" = None
    is_branch: bool = False
    depth: int = 0
    # What has been built here, so that asking for the same thing twice gives the same value.
    built: dict[Hashable, Any] = field(default_factory=dict)
    # The boolean values that must be true throughout, or else the run fails.
    conditions: dict[Any, None] = field(default_factory=dict)
    # For each value that stands for a batch of conditions that have been checked, those conditions.
    checked: dict[Any, Set[Any]] = field(default_factory=dict)

    def outwards(self) -> Iterator["OnnxScope"]:
        scope: OnnxScope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(eq=False)
class OnnxNode:
    op: str
    inputs: Sequence[Any]  # values, and None for an optional input that is left out
    attrs: Mapping[str, Any]
    scope: OnnxScope
    serial: int
    outputs: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The attribute that holds a loop's body or a branch."""

    scope: OnnxScope
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # How many of the last outputs, here and on the node, may be dropped if nothing uses them.
    optional: int = 0


class Builder:
    def __init__(self, fuses_loops: bool) -> None:
        self.fuses_loops = fuses_loops  # whether a loop may become one of ONNX's recurrent layers
        self.root = self.scope = OnnxScope()
        self.serials = itertools.count()
        self.host_calls: list[Any] = []
        self.positive: set[Any] = set()  # the sizes that one of those checks

    def nested(self, is_branch: bool) -> AbstractContextManager[OnnxScope]:
        return self.within(OnnxScope(self.scope, is_branch, self.scope.depth + 1))

    @contextmanager
    def within(self, scope: OnnxScope) -> Iterator[OnnxScope]:
        outer, self.scope = self.scope, scope
        try:
            yield self.scope
        finally:
            self.scope = outer

    def home(self, least_depth: int) -> OnnxScope:
        """Returns the outermost scope that can compute something whose deepest input is at `least_depth`.

        Work that is the same at every step moves out of its loop. Work in a branch stays there, since
        it may fail when the branch is not taken.
        """
        scope = self.scope
        while scope.parent is not None and scope.depth > least_depth and not scope.is_branch:
            scope = scope.parent
        return scope

    def find(self, key: Hashable) -> Any:
        """Returns what the current scope or one around it has built under a key, or None."""
        for scope in self.scope.outwards():
            if key in scope.built:
                return scope.built[key]
        return None

    def forget(self, nodes: Container[OnnxNode]) -> None:
        """Keeps `find` from returning some nodes of the main graph."""
        built = self.root.built.items()
        self.root.built = {
            key: own for key, own in built if not isinstance(own, OnnxNode) or own not in nodes
        }


BUILDER: ContextVar[Builder] = ContextVar("builder")


@contextmanager
def building(fuses_loops: bool = True) -> Iterator[Builder]:
    """Opens a block in which operations on symbolic values add nodes to a new graph."""
    token = BUILDER.set(Builder(fuses_loops))
    try:
        yield BUILDER.get()
    finally:
        BUILDER.reset(token)
