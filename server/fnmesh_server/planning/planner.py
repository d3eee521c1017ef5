"""Makes a function's graph into a *program*, and a program into a *plan* for each placement of its resources.

Their results follow from their arguments alone. `cache.py` sees that each runs only once.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fnmesh_graph import devices, library, ops, portable
from fnmesh_graph.graph import Arg, Graph, Variation
from fnmesh_graph.passes.collectives import lower_collectives
from fnmesh_graph.passes.cut import Component, cut
from fnmesh_graph.passes.data_parallel import State, distribute
from fnmesh_graph.passes.lookups import read_only_rows
from fnmesh_graph.passes.overlap import divide_step
from fnmesh_graph.passes.place import Home, place
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.resources import Identity, Named, ResourceUse, Writes, resolve
from fnmesh_graph.passes.shards import ShardLayout, shard
from fnmesh_graph.passes.varying import ShapeRule, has_open_shapes, mark_varying
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1 import link_pb2
from fnmesh_server.planning.parallelism import Parallelism
from fnmesh_server.planning.sources import GraphSource, function
from fnmesh_server.state.membership import Topology
from fnmesh_server.state.weights import Writers


@dataclass(frozen=True, eq=False)
class Program:
    """A function with its calls inlined and its resources resolved."""

    args: Sequence[Arg]
    graph: Graph
    resources: Sequence[ResourceUse]
    result_count: int
    writes: bool
    variation: Variation  # of its nodes, unless their shapes depend on data
    parallelism: Parallelism | None = None


class Replicas(NamedTuple):
    """The devices of a data-parallel step."""

    devices: tuple[str, ...]
    replicated: tuple[int, ...]  # the positions of the resources that each of them has a copy of
    splits_batch: bool  # otherwise each computes all of it


class Placement(NamedTuple):
    """The facts that a plan depends on besides its program."""

    homes: tuple[Home, ...]  # one for each resource, or for each of its shards or replicas
    layouts: tuple[tuple[int, ShardLayout], ...]  # the position and the layout of each sharded resource
    topology: Topology
    strict: bool
    replicas: Replicas | None = None
    # For an asynchronous step, whose `homes` come twice: the worker for its gradient, or "" for any.
    gradient_worker: str | None = None


@dataclass(frozen=True)
class PlanPart:
    """One worker's part of a plan."""

    install: link_pb2.Message
    tensors: Sequence[int]  # positions among the call's tensor arguments
    resources: Sequence[int]
    results: Sequence[int]
    pinned: Sequence[int]  # the resources from which an asynchronous step computes its gradient


@dataclass(frozen=True, eq=False)
class Plan:
    id: int
    placed: Graph
    homes: Sequence[str]  # the device of each resource, or of each of its shards
    transfers: Sequence[tuple[str, str, str]]  # the tensor, and the devices from which and to which it goes
    parts: Mapping[str, PlanPart]  # by worker
    # Makes the plan's tensor arguments from the call's.
    feed: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None


def make_program(source: GraphSource, inlined: Graph, aliases: Mapping[int, int], kernels: Writes) -> Program:
    """Runs the passes that depend only on the function, and on which of its arguments are one variable."""
    graph = prune(source.adapt(inlined))
    known = ops.INTERNAL | ops.LOWERED | kernels.keys()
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
    resolved = resolve(graph, aliases, kernels)
    lowered = read_only_rows(lower_collectives(resolved.graph))
    args = source.parallelism.as_compiled(lowered.args) if source.parallelism else lowered.args
    variation = Variation.ARGUMENTS if source.has_open_sizes or has_open_shapes(args) else Variation.NONE
    if source.writers and (written := _written_by(source.writers, source.library, kernels)) is not None:
        lowered = _with_constant_states(lowered, resolved.resources, written, source.packs)
    return Program(
        graph.args,
        lowered,
        resolved.resources,
        len(graph.results),
        any(resource.written for resource in resolved.resources),
        Variation.MODEL if source.is_model else variation,
        source.parallelism,
    )


def make_plan(number: int, program: Program, placement: Placement, rules: Mapping[str, ShapeRule]) -> Plan:
    """Runs the passes that depend on where the resources are."""
    homes, layouts, topology, strict, replicas, gradient_worker = placement
    feed, deferred = None, 0
    if replicas is not None:
        assert program.parallelism is not None
        if replicas.splits_batch:
            feed = functools.partial(program.parallelism.split, count=len(replicas.devices))
        program, layouts = _with_replicas(program, replicas, layouts)
    program = _with_shards(program, dict(layouts))
    if gradient_worker is not None:
        program, deferred = _with_deferred_update(program, gradient_worker), len(program.resources)
    placed = place(program.graph, homes, topology.devices, strict=strict, replacements=topology.replacements)
    placed = mark_varying(placed, rules, program.variation)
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
    parts = {worker: _part(number, program, own, written, deferred) for worker, own in by_worker.items()}
    return Plan(number, placed, settled, transfers, parts, feed)


def _written_by(writers: Writers, own: library.Library, kernels: Writes) -> Container[Identity] | None:
    """Returns the resources that any signature of a model writes, or None if one cannot be planned."""
    if writers.written is None:
        with contextlib.suppress(Error):
            graphs = (function(own, name, {}).build(own) for name in writers.functions)
            uses = (use for graph in graphs for use in resolve(graph, {}, kernels).resources)
            writers.written = {use.key for use in uses if use.written}
    return writers.written


def _with_constant_states(
    graph: Graph, resources: Sequence[ResourceUse], written: Container[Identity], packs: Container[str]
) -> Graph:
    first = len(graph.args) - len(resources)
    states = [
        arg
        if resource.key in written
        else replace(
            arg, is_constant=True, may_pack=isinstance(resource.key, Named) and resource.key.name in packs
        )
        for arg, resource in zip(graph.args[first:], resources)
    ]
    return replace(graph, args=(*graph.args[:first], *states))


def _with_replicas(
    program: Program, replicas: Replicas, layouts: Sequence[tuple[int, ShardLayout]]
) -> tuple[Program, tuple[tuple[int, ShardLayout], ...]]:
    """Returns the program with a resource for each copy, and the layouts at their new positions."""
    assert program.parallelism is not None
    replicated = set(replicas.replicated)
    counts = [len(replicas.devices) if i in replicated else 1 for i in range(len(program.resources))]
    graph = distribute(
        program.graph,
        program.parallelism.batch_axes if replicas.splits_batch else (),
        [State(i in replicated, resource.written) for i, resource in enumerate(program.resources)],
        replicas.devices,
    )
    resources = [resource for resource, count in zip(program.resources, counts) for _ in range(count)]
    moved = tuple((sum(counts[:position]), layout) for position, layout in layouts)
    return replace(program, graph=graph, resources=resources), moved


def _with_deferred_update(program: Program, worker: str) -> Program:
    stale = [replace(resource, written=False) for resource in program.resources]
    graph = divide_step(program.graph, len(stale), worker)
    return replace(program, graph=graph, resources=[*stale, *program.resources])


def _with_shards(program: Program, layouts: Mapping[int, ShardLayout]) -> Program:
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


def _part(
    plan: int, program: Program, components: Mapping[str, Component], written: Sequence[int], deferred: int
) -> PlanPart:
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
        deferred=sum(i >= len(program.graph.args) - deferred for i in args),
    )
    resources = [i - tensor_count for i in args[len(tensors) :]]
    read = {ref.name for part in components.values() for node in part.graph.nodes for ref in node.inputs}
    stale = range(tensor_count, tensor_count + deferred)
    return PlanPart(
        link_pb2.Message(install=install),
        tensors,
        resources,
        [i for i in results if i < program.result_count],
        [i - tensor_count for i in args if i in stale and program.graph.args[i].name in read],
    )
