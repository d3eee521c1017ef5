"""Splits the batch of a training step over replicas, and keeps the results of the step on the whole batch.

`partitioner` rewrites the step as the program of one replica. It follows the batch's axis through each op
that has a rule, and gathers the batch before an op that has none, so a missing rule costs time and never
changes a result. `buckets` orders the sums over the replicas, and `spread` copies the program onto each.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph import limits
from fnmesh_graph.graph import Arg, Graph, Ref
from fnmesh_graph.passes.data_parallel import array_rules, math_rules, sizes  # noqa: F401 (they register)
from fnmesh_graph.passes.data_parallel.buckets import schedule
from fnmesh_graph.passes.data_parallel.builder import (
    EXTENT,
    Builder,
    Layout,
    UnsplittableListError,
    Value,
    local_hint,
)
from fnmesh_graph.passes.data_parallel.partitioner import partition
from fnmesh_graph.passes.data_parallel.spread import spread
from fnmesh_protos.errors import exhausted, invalid


class State(NamedTuple):
    is_replicated: bool  # otherwise it exists once, as a sharded variable does
    is_written: bool


def distribute(
    graph: Graph, batch_axes: Sequence[int], states: Sequence[State], devices: Sequence[str]
) -> Graph:
    """Returns the step for a replica on each device, given its graph with its resources resolved.

    A tensor argument that has a batch axis becomes one for each replica, and so does a replicated state.
    If the batch is split, an `EXTENT` for each replica follows the tensors.
    """
    if sum(1 for _ in graph.walk()) * len(devices) > limits.MAX_NODES:
        raise exhausted(
            f"on {len(devices)} replicas, the step passes the limit of {limits.MAX_NODES} nodes; use fewer"
        )
    tensors, resources = (
        graph.args[: len(graph.args) - len(states)],
        graph.args[len(graph.args) - len(states) :],
    )
    args = [_tensor(arg, batch_axes[i] if i < len(batch_axes) else -1) for i, arg in enumerate(tensors)]
    args += [
        Value(Ref(arg.name), Layout.WHOLE if state.is_replicated else Layout.SINGLE, None)
        for arg, state in zip(resources, states)
    ]
    declared = [arg.shape[value.axis] for arg, value in zip(tensors, args) if value.is_split and arg.shape]
    fixed_rows = max([0, *declared])
    try:
        program = _for_one_replica(
            Builder(len(devices), splits_lists=True, fixed_rows=fixed_rows), graph, args
        )
    except UnsplittableListError:
        program = _for_one_replica(
            Builder(len(devices), splits_lists=False, fixed_rows=fixed_rows), graph, args
        )
    tensors = tuple(replace(arg, shape=local_hint(arg.shape, value)) for arg, value in zip(tensors, args))
    is_split = [value.layout is Layout.ROWS for value in args[: len(tensors)]]
    extents = [EXTENT] * any(is_split)
    written = [state.is_replicated for state in states if state.is_written]
    return spread(
        schedule(replace(program, args=(*tensors, *extents, *resources)), len(devices)),
        devices,
        [*is_split, *[True] * len(extents), *(state.is_replicated for state in states)],
        [*[False] * (len(graph.results) - len(written)), *written],
    )


def _for_one_replica(builder: Builder, graph: Graph, args: Sequence[Value]) -> Graph:
    results = [builder.whole(value) for value in partition(builder, graph, args)]
    return builder.finish(graph.args, results)


def _tensor(arg: Arg, axis: int) -> Value:
    dims = sizes.from_hint(arg.shape, arg.name)
    if axis < 0:
        return Value(Ref(arg.name), Layout.WHOLE, dims)
    if dims is None or axis >= len(dims):
        raise invalid(
            f"the argument {arg.name} is to be split along axis {axis}; declare a shape with that axis"
        )
    return Value(Ref(arg.name), Layout.ROWS, (*dims[:axis], sizes.BATCH, *dims[axis + 1 :]), axis)
