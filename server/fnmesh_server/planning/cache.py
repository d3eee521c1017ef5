"""Keeps graphs, programs and plans, so that each is built once. What is evicted is rebuilt the same.

The cache builds nothing itself. It hands out a `Build`, whose work somebody else runs and reports.
"""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from fnmesh_graph.graph import Graph
from fnmesh_graph.library import Entry, Library
from fnmesh_protos.errors import Error
from fnmesh_server import limits
from fnmesh_server.planning import planner
from fnmesh_server.planning.planner import Placement, Plan, Program
from fnmesh_server.planning.sources import GraphSource
from fnmesh_server.state.membership import Membership

T = TypeVar("T")
_Builds: TypeAlias = "OrderedDict[Any, Build[Any]]"


@dataclass(eq=False)
class Build(Generic[T]):
    """A graph, a program or a plan that is being built, or has been."""

    work: Callable[[], T] | None  # a pure function; None once it has run
    result: T | None = None
    error: Error | None = None
    is_evicted: bool = False
    children: _Builds = field(default_factory=OrderedDict)  # a graph's programs, or a program's plans

    def plans(self) -> Iterator[Plan]:
        """Yields the finished plans at or below it, the most recently used first."""
        if isinstance(self.result, Plan):
            yield self.result
        for child in reversed(self.children.values()):
            yield from child.plans()


@dataclass
class _RecordingLibrary(Library):
    """A copy of a library that notes which functions are looked up in it."""

    used: set[str] = field(default_factory=set)

    def entry(self, name: str) -> Entry:
        self.used.add(name)
        return super().entry(name)


class _GraphBuild(Build[Graph]):
    def __init__(self, source: GraphSource, pinned: dict[str, Entry]) -> None:
        self.source = source
        self.callees = pinned | source.library.entries  # narrowed to those in use, once that is known
        self._version = source.library.version
        self._copy = _RecordingLibrary(dict(self.callees))
        super().__init__(functools.partial(source.build, self._copy))

    def narrow(self) -> None:
        self.callees = {name: self.callees[name] for name in self._copy.used & self.callees.keys()}
        del self._copy

    def is_current(self, library: Library) -> bool:
        """Returns whether none of its callees has been replaced.

        One that has only been removed stays in use.
        """
        if library.version != self._version:
            for name, used in self.callees.items():
                current = library.entries.get(name, used)
                if current.identity is not used.identity or current.gradient != used.gradient:
                    return False
            self._version = library.version
        return True


class PlanCache:
    def __init__(self, membership: Membership) -> None:
        self.unstarted: list[Build[Any]] = []
        self._membership = membership
        # Apart, so that a stream of single ops cannot evict the plans of functions and models.
        self._registered: _Builds = OrderedDict()
        self._unregistered: _Builds = OrderedDict()
        # The callees that each function was built with. They outlive eviction, and their own removal.
        self._pinned: dict[Hashable, dict[str, Entry]] = {}
        self._plan_ids = itertools.count(1)

    def graph(self, source: GraphSource) -> Build[Graph]:
        builds = self._registered if source.is_registered else self._unregistered
        key = source.owner, source.variant
        if isinstance(build := _find(builds, key), _GraphBuild) and build.is_current(source.library):
            return build
        return self._add(
            builds, key, _GraphBuild(source, self._pinned.get(source.owner, {})), limits.MAX_GRAPHS
        )

    def program(
        self, graph: Build[Graph], source: GraphSource, aliases: tuple[tuple[int, int], ...]
    ) -> Build[Program]:
        key = source.adapter, source.is_model, aliases
        if (build := _find(graph.children, key)) is not None:
            return build
        assert graph.result is not None
        kernels = dict(self._membership.kernels)
        work = functools.partial(planner.make_program, source, graph.result, dict(aliases), kernels)
        return self._add(graph.children, key, Build(work), limits.MAX_PROGRAMS_PER_GRAPH)

    def plan(self, program: Build[Program], placement: Placement) -> Build[Plan]:
        if (build := _find(program.children, placement)) is not None:
            return build
        assert program.result is not None
        number, rules = next(self._plan_ids), self._membership.shape_rules
        work = functools.partial(planner.make_plan, number, program.result, placement, rules)
        return self._add(program.children, placement, Build(work), limits.MAX_PLANS_PER_PROGRAM)

    def finish(self, build: Build[T], result: T | Error) -> None:
        build.work = None
        if isinstance(result, Error):
            build.error = result
            return
        build.result = result
        if isinstance(build, _GraphBuild):
            build.narrow()
            if build.source.is_registered and not build.is_evicted:
                self._pinned.setdefault(build.source.owner, {}).update(build.callees)

    def forget(self, owners: Container[Hashable]) -> None:
        """Drops all that was built for some functions. Calls in progress keep what they have."""
        for builds in (self._registered, self._unregistered):
            for key in [key for key in builds if key[0] in owners]:
                builds.pop(key).is_evicted = True
        self._pinned = {owner: callees for owner, callees in self._pinned.items() if owner not in owners}

    def plans(self) -> Iterator[Plan]:
        for graph in (*self._registered.values(), *self._unregistered.values()):
            yield from graph.plans()

    def latest_plan(self, owner: Hashable) -> Plan | None:
        """Returns the plan that a function was last run with, if one is still kept."""
        graphs = (graph for key, graph in reversed(self._registered.items()) if key[0] == owner)
        return next((plan for graph in graphs for plan in graph.plans()), None)

    def _add(self, builds: _Builds, key: Hashable, build: Build[T], limit: int) -> Build[T]:
        finished = (old for old, other in builds.items() if other.work is None)
        for old in (
            [key] if key in builds else list(itertools.islice(finished, max(0, len(builds) + 1 - limit)))
        ):
            builds.pop(old).is_evicted = True
        builds[key] = build
        self.unstarted.append(build)
        return build


def _find(builds: _Builds, key: Hashable) -> Build[Any] | None:
    # A failure is not kept: the missing callee may be registered next.
    if (build := builds.get(key)) is None or build.error is not None:
        return None
    builds.move_to_end(key)
    return build
