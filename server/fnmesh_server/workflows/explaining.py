"""Describes a plan for its user, with the sizes and the engines that a worker finds for it."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fnmesh_graph import portable
from fnmesh_graph.graph import Graph
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_protos.v1.link_pb2 import Component, Measure, Measurement
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator, clock
from fnmesh_server.planning import sources
from fnmesh_server.planning.planner import Plan
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Reference, Resource, Scope
from fnmesh_server.transactions.calls import Planned
from fnmesh_server.transactions.operations import (
    CallFunction,
    Operation,
    Request,
)

UNKNOWN = -1


class Measured(NamedTuple):
    input_bytes: list[list[int]]  # of each node that `Graph.walk` gives
    pieces: Sequence[pb.Plan.Piece] = ()


async def explain(coordinator: Coordinator, catalog: Catalog, operation: Operation, name: str) -> pb.Plan:
    planned = await coordinator.plan(operation)
    plan = planned.plan
    assert plan is not None
    outlines = [outline_of(catalog.get(key)) for key in planned.keys]
    components = [component for part in plan.parts.values() for component in part.install.install.components]
    if plan.feed is not None:
        tensors = plan.feed(planned.tensors)
        program = replace(planned.program, args=plan.placed.args)
        planned = planned._replace(program=program, arguments=tensors, tensors=tensors)
    measured = await measure(coordinator, plan.placed, planned, outlines, components=components)
    described = describe(plan, name, measured.input_bytes)
    described.pieces.extend(measured.pieces)
    return described


def describe(plan: Plan, name: str, input_bytes: Sequence[Sequence[int]] | None = None) -> pb.Plan:
    described = pb.Plan(function=name)
    sizes: dict[str, int] = {}
    for node, measured in zip(plan.placed.walk(), input_bytes or _unmeasured(plan.placed)):
        sizes.update((f"{ref.name}:{ref.output}", size) for ref, size in zip(node.inputs, measured))
        described.nodes.add(
            name=node.name,
            op=node.op,
            device=node.device,
            reason=node.reason,
            inputs=[ref.name for ref in node.inputs],
            input_outputs=[ref.output for ref in node.inputs],
            input_bytes=measured,
        )
    for tensor, source, to in plan.transfers:
        described.transfers.add(
            tensor=tensor, source=source, destination=to, bytes=sizes.get(tensor, UNKNOWN)
        )
    return described


def outline_of(resource: Resource | None) -> pb.Outline | None:
    return None if resource is None else pb.Outline(dtype=resource.info.dtype, shape=resource.info.shape)


async def measure(
    coordinator: Coordinator,
    graph: Graph,
    call: Planned,
    states: Sequence[pb.Outline | None],
    guess: bool = False,
    components: Sequence[Component] = (),
) -> Measured:
    """Measures a graph, and lists the pieces of its components. With `guess`, an open size counts as 1."""
    args = [*_tensor_args(call, guess), *(pb.Value(outline=outline) for outline in states)]
    encoded = await asyncio.to_thread(
        lambda: Measure(graphs=portable.encode(graph), args=args, components=components).SerializeToString()
    )
    measuring = CallFunction(sources.MEASURE, [np.frombuffer(encoded, np.uint8)], Scope(""))
    try:
        reply = await coordinator.run(Request(measuring, deadline=clock() + limits.MEASURE_SECONDS))
    except Error:  # a plan is worth having without its sizes
        return Measured(list(_unmeasured(graph)))
    answer = Measurement.FromString(np.asarray(reply.results[0]).tobytes())
    sizes = iter(answer.input_bytes)
    return Measured([list(itertools.islice(sizes, len(node.inputs))) for node in graph.walk()], answer.pieces)


def _unmeasured(graph: Graph) -> Iterator[list[int]]:
    return ([UNKNOWN] * len(node.inputs) for node in graph.walk())


def _tensor_args(call: Planned, guess: bool) -> Iterator[pb.Value]:
    given = iter(call.tensors)
    for argument, arg in zip(call.arguments, call.program.args):
        if isinstance(argument, Reference):
            continue
        array = None if argument is None else next(given)
        shape = arg.shape if array is None else array.shape
        if array is not None and array.size <= tensors.MAX_RANK and array.dtype.kind in "iu":
            yield pb.Value(tensor=tensors.to_proto(array))  # it may decide a shape
        elif shape is not None and (guess or UNKNOWN not in shape):
            yield pb.Value(outline=pb.Outline(dtype=dtypes.to_enum(arg.dtype), shape=map(abs, shape)))
        else:
            yield pb.Value()
