"""The bytes that collectives send, from the cut plan and the values on its edges. No mesh is needed."""

from collections import Counter

import numpy as np
import pytest

from fnmesh_graph import devices, ops
from fnmesh_graph.graph import Arg, Graph, Ref
from fnmesh_graph.passes.collectives import lower_collectives
from fnmesh_graph.passes.cut import cut
from fnmesh_graph.passes.place import place
from fnmesh_graph.passes.replicate import replicate
from fnmesh_graph.passes.verify import verify
from fnmesh_graph.plugins import make_node
from fnmesh_worker import kernels
from fnmesh_worker.kernels.registry import BoundKernel

# Divisible by no count of members, so that the chunks are uneven.
ELEMENTS = 10_007
SHAPE_BYTES = 8


def run(op, parts, **attrs):
    """Each member's result, and the bytes that each sends."""
    kernels.load_all()
    members = [f"{devices.worker_name(task)}/device:CPU:0" for task in range(len(parts))]
    node = make_node("collective", op, Ref("x"), T=parts.dtype, **attrs)
    graph = lower_collectives(replicate(Graph((Arg("x", parts.dtype),), (node,), node.outputs), members, [0]))
    verify(graph)
    placed = place(graph, [], members)
    values = {Ref(arg.name): part for arg, part in zip(placed.args, parts)}
    for node in placed.nodes:
        values.update(
            zip(node.outputs, BoundKernel(node.op, node.attrs)(np, [values[ref] for ref in node.inputs]))
        )
    sizes = {f"{ref.name}:{ref.output}": value.nbytes for ref, value in values.items()}
    sent = Counter()
    for device, component in cut(placed, [], [], members[0]).items():
        assert len(component.args) <= 1, "a member may take no other's input from the coordinator"
        sent[device] = sum(sizes[node.reason] for node in component.graph.walk() if node.op == ops.SEND)
    return [values[ref] for ref in placed.results], [sent[device] for device in members]


def inputs(members):
    return np.random.default_rng(members).integers(100, size=(members, ELEMENTS))


@pytest.mark.parametrize("members", [2, 3, 4, 8, 16])
def test_a_member_of_an_all_reduce_sends_less_than_twice_its_tensor(members):
    parts = inputs(members)
    results, sent = run(ops.ALL_REDUCE, parts, merge_op="Add", final_op="Id")
    np.testing.assert_array_equal(results, [parts.sum(axis=0)] * members)
    assert sum(sent) == 2 * (members - 1) * parts[0].nbytes + members * SHAPE_BYTES
    assert max(sent) < 2 * parts[0].nbytes


@pytest.mark.parametrize("members", [2, 3, 4, 8])
def test_a_member_of_a_broadcast_sends_two_copies_at_most(members):
    parts = inputs(members)
    results, sent = run(ops.BROADCAST, parts, root=1)
    np.testing.assert_array_equal(results, [parts[1]] * members)
    assert sum(sent) == (members - 1) * parts[0].nbytes
    assert max(sent) <= 2 * parts[0].nbytes


@pytest.mark.parametrize("members", [2, 3, 4])
def test_a_member_of_an_all_gather_sends_one_copy_to_each_other(members):
    parts = inputs(members)
    results, sent = run(ops.ALL_GATHER, parts)
    np.testing.assert_array_equal(results, [parts.ravel()] * members)
    assert sent == [(members - 1) * parts[0].nbytes] * members
