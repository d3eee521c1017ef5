"""Plans each call once: a function becomes a *program*, then a *plan* for each placement of its resources."""

import asyncio
import itertools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from fnmesh_graph import devices, library, ops, portable
from fnmesh_graph.graph import Arg, Graph, Variation
from fnmesh_graph.passes.collectives import lower_collectives
from fnmesh_graph.passes.cut import Component, cut
from fnmesh_graph.passes.lookups import read_only_rows
from fnmesh_graph.passes.place import Home, place
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.resources import Named, Resource, Writes, resolve
from fnmesh_graph.passes.shards import Layout, shard
from fnmesh_graph.passes.varying import ShapeRule, has_open_shapes, mark_varying
from fnmesh_protos import dtypes
from fnmesh_protos.errors import unimplemented
from fnmesh_protos.v1 import link_pb2
from fnmesh_server import limits

F = TypeVar("F", bound="Future[Any] | asyncio.Future[Any]")
K = TypeVar("K")
T = TypeVar("T")


class Source(NamedTuple):
    """Something that can be called."""

    name: str
    owner: Hashable  # its programs are dropped when this is forgotten
    variant: Hashable
    # Runs on the event loop, to capture what it needs. What it returns runs on a thread.
    capture: Callable[[], Callable[[], Graph]]
    # A change to the graph for one way of calling it, and a key for that change.
    adapt: Callable[[Graph], Graph] = lambda graph: graph
    adapter: Hashable = None
    is_model: bool = False  # whether it is a signature of a loaded model
    reads_constants: bool = False  # whether nothing can write to its resources
    packs: Container[str] = ()  # the names of those that its engine may keep a copy of


@dataclass(frozen=True, eq=False)
class Topology:
    """The devices of the mesh, the default one first. A new one takes its place when they change."""

    devices: tuple[str, ...] = ()
    heirs: Mapping[int, int] = field(
        default_factory=dict
    )  # the task that stands in for each that was drained


@dataclass(frozen=True)
class Share:
    """One worker's part of a plan."""

    install: link_pb2.Message
    tensors: Sequence[int]  # positions among the call's tensor arguments
    resources: Sequence[int]
    results: Sequence[int]


@dataclass(frozen=True, eq=False)
class Plan:
    id: int
    placed: Graph
    homes: Sequence[str]  # the device of each resource, or of each of its shards
    transfers: Sequence[tuple[str, str, str]]  # the tensor, and the devices from which and to which it goes
    shares: Mapping[str, Share]  # by worker


@dataclass(frozen=True, eq=False)
class Program:
    """A function with its calls inlined and its resources resolved."""

    args: Sequence[Arg]
    graph: Graph
    resources: Sequence[Resource]
    result_count: int
    writes: bool
    variation: Variation  # of its nodes, unless their shapes depend on data
    plans: OrderedDict[Hashable, "asyncio.Future[Plan]"] = field(default_factory=OrderedDict)


class Planner:
    def __init__(
        self, kernels: Writes, shape_rules: Mapping[str, ShapeRule], on_plan_dropped: Callable[[int], None]
    ) -> None:
        self._kernels = kernels
        self._shape_rules = shape_rules
        self._on_plan_dropped = on_plan_dropped
        self._programs: OrderedDict[tuple[Hashable, ...], asyncio.Future[Program]] = OrderedDict()
        self._graphs: OrderedDict[tuple[Hashable, ...], Future[Graph]] = OrderedDict()
        self._builders = ThreadPoolExecutor(8, "builder")
        self._ids = itertools.count(1)
        self._threads = ThreadPoolExecutor(8, "planner")
        self._loop = asyncio.get_running_loop()

    def program(self, source: Source, aliases: tuple[tuple[int, int], ...]) -> "asyncio.Future[Program]":
        def start() -> Callable[[], Program]:
            # However a function is called, its graph is built, and shown to the plugins, only once.
            graph = self._cached(
                self._graphs,
                limits.MAX_PROGRAMS,
                (source.owner, source.variant),
                source.capture,
                self._builders.submit,
            )
            return lambda: self._make_program(source, graph.result(), dict(aliases))

        key = (source.owner, source.variant, source.adapter, source.is_model, aliases)
        return self._cached(self._programs, limits.MAX_PROGRAMS, key, start, self._run)

    def plan(
        self,
        program: Program,
        homes: Sequence[Home],
        layouts: Mapping[int, Layout],
        topology: Topology,
        strict: bool,
    ) -> "asyncio.Future[Plan]":
        """`layouts` has the resources that are sharded, by position, and `homes` an entry for each shard."""

        def start() -> Callable[[], Plan]:
            return lambda: self._make_plan(_with_shards(program, layouts), homes, topology, strict)

        key = (topology, strict, *[home.device for home in homes], *layouts.items())
        return self._cached(program.plans, limits.MAX_PLANS_PER_PROGRAM, key, start, self._run)

    def latest_plan(self, owner: Hashable) -> Plan | None:
        """The plan that a function was last run with, if one is still kept."""
        for key, program in reversed(self._programs.items()):
            if key[0] == owner and program.done() and not program.exception():
                for plan in reversed(program.result().plans.values()):
                    if plan.done() and not plan.exception():
                        return plan.result()
        return None

    def forget(self, owner: Hashable) -> None:
        """Running calls keep their plans alive, and workers drop each plan when the last of them ends."""
        for cache in (self._graphs, self._programs):
            for key in [key for key in cache if key[0] == owner]:
                del cache[key]

    def _run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return self._loop.run_in_executor(self._threads, work)

    def _cached(
        self, cache: OrderedDict[K, F], limit: int, key: K, start: Callable[[], Any], run: Callable[[Any], F]
    ) -> F:
        # A failure is not kept: the missing callee may be registered next.
        if key in cache and not (cache[key].done() and cache[key].exception()):
            cache.move_to_end(key)
            return cache[key]
        if key not in cache and len(cache) >= limit:
            cache.popitem(last=False)
        cache[key] = run(start())
        cache[key].add_done_callback(lambda made: made.exception())  # seen, even if no call waits any more
        return cache[key]

    def _make_program(self, source: Source, inlined: Graph, aliases: Mapping[int, int]) -> Program:
        graph = prune(source.adapt(inlined))
        known = ops.INTERNAL | ops.LOWERED | self._kernels.keys()
        if absent := {
            node.op: " in ".join(reversed(node.origin)) for node in graph.walk() if node.op not in known
        }:
            raise library.no_kernels(absent)
        if dtypes.VARIANT in map(graph.dtypes().get, graph.results) or any(
            arg.dtype == dtypes.VARIANT for arg in graph.args
        ):
            raise unimplemented(
                "a function that a client calls cannot take or return a variant; stack the tensor list"
            )
        resolved = resolve(graph, aliases, self._kernels)
        lowered = read_only_rows(lower_collectives(resolved.graph))
        variation = Variation.ARGUMENTS if has_open_shapes(lowered.args) else Variation.NONE
        if source.reads_constants:
            lowered = _with_constant_states(lowered, resolved.resources, source.packs)
        return Program(
            graph.args,
            lowered,
            resolved.resources,
            len(graph.results),
            any(resource.written for resource in resolved.resources),
            Variation.MODEL if source.is_model else variation,
        )

    def _make_plan(self, program: Program, homes: Sequence[Home], topology: Topology, strict: bool) -> Plan:
        placed = place(program.graph, homes, topology.devices, strict=strict, heirs=topology.heirs)
        placed = mark_varying(placed, self._shape_rules, program.variation)
        written = [i for i, resource in enumerate(program.resources) if resource.written]
        users = {ref.name: node.device for node in placed.nodes for ref in node.inputs}
        states = placed.args[len(placed.args) - len(homes) :]
        settled = [home.device or users[state.name] for home, state in zip(homes, states)]
        components = cut(placed, settled, [settled[i] for i in written], topology.devices[0])
        by_worker: dict[str, dict[str, Component]] = defaultdict(dict)
        for device, component in components.items():
            by_worker[devices.worker_of(device)][device] = component
        transfers = [
            (node.reason, device, node.attrs["peer"])
            for device, component in components.items()
            for node in component.graph.walk()
            if node.op == ops.SEND
        ]
        number = next(self._ids)
        plan = Plan(
            number,
            placed,
            settled,
            transfers,
            {worker: _share(number, program, own, written) for worker, own in by_worker.items()},
        )
        weakref.finalize(plan, self._loop.call_soon_threadsafe, self._on_plan_dropped, number).atexit = False
        return plan


def _with_constant_states(graph: Graph, resources: Sequence[Resource], packs: Container[str]) -> Graph:
    first = len(graph.args) - len(resources)
    states = [
        replace(
            arg, is_constant=True, may_pack=isinstance(resource.key, Named) and resource.key.name in packs
        )
        for arg, resource in zip(graph.args[first:], resources)
    ]
    return replace(graph, args=(*graph.args[:first], *states))


def _with_shards(program: Program, layouts: Mapping[int, Layout]) -> Program:
    if not layouts:
        return program
    first = len(program.graph.args) - len(program.resources)
    resources = [
        resource
        for position, resource in enumerate(program.resources)
        for _ in (layouts[position].homes if position in layouts else [resource])
    ]
    graph = shard(program.graph, {first + position: layout for position, layout in layouts.items()})
    return replace(program, graph=graph, resources=resources)


def _share(plan: int, program: Program, components: Mapping[str, Component], written: Sequence[int]) -> Share:
    tensor_count = len(program.graph.args) - len(program.resources)
    args = sorted({i for component in components.values() for i in component.args})
    results = sorted(i for component in components.values() for i in component.results)
    local = {i: position for position, i in enumerate(args)}
    tensors = [i for i in args if i < tensor_count]
    install = link_pb2.Install(
        plan=plan,
        components=[
            link_pb2.Component(
                device=device,
                graphs=portable.encode(part.graph),
                args=[local[i] for i in part.args],
                results=part.results,
            )
            for device, part in components.items()
        ],
        written=[
            local[tensor_count + written[i - program.result_count]] - len(tensors)
            for i in results
            if i >= program.result_count
        ],
    )
    resources = [i - tensor_count for i in args[len(tensors) :]]
    return Share(
        link_pb2.Message(install=install),
        tensors,
        resources,
        [i for i in results if i < program.result_count],
    )
