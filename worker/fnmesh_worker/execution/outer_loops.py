"""Finds the outer loops whose steps differ in their shapes, and which XLA would compile again at each."""

from collections.abc import Container

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph, Node, Ref, Variation
from fnmesh_graph.passes.varying import mark_all
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.execution import analysis


def body_for_host(loop: Node) -> Graph:
    """Returns a loop's body as the host runs it. On a CPU, it is marked if a counter decides its shapes.

    An innermost loop needs no mark, since tracing it shows the same.
    """
    body = loop.bodies[0]
    if DEVICE.get().is_gpu or analysis.is_innermost(loop) or not _counter_decides_shapes(body):
        return body
    return mark_all(body, Variation.DATA)


def _counter_decides_shapes(body: Graph) -> bool:
    folded = analysis.foldable(body)
    counted = {
        Ref(arg.name)
        for i, arg in enumerate(body.args)
        if arg.dtype.kind == "i" and not body.passes_through(i)
    }
    for node in body.nodes:
        if node.op in ops.SHAPE_READERS or counted.isdisjoint(node.inputs):
            continue
        if not counted.isdisjoint(_compiled_in(node, folded)):
            return True
        if not node.bodies:
            counted.update(ref for ref, dtype in zip(node.outputs, node.dtypes) if dtype.kind == "i")
    return False


def _compiled_in(node: Node, folded: Container[str]) -> list[Ref]:
    """Returns the inputs of which each new value costs a compilation."""
    if node.op == ops.WHILE:
        body = node.bodies[0]
        return [node.inputs[i] for i in analysis.static_args(body) if body.passes_through(i)]
    return [] if analysis.is_moving_slice(node, folded) else analysis.static_inputs(node)
