"""Makes one loop, branch or call out of those in which the members of a collective meet."""

from collections.abc import Sequence
from dataclasses import replace

from fnmesh_graph import ops
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.replicate import prefixed
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, unimplemented

_SELECTS = {ops.WHILE: "the condition of a loop", ops.CASE: "the choice of a branch"}


def fuse(parts: Sequence[Node], selector: DType | None) -> tuple[list[Node], dict[Ref, Ref]]:
    """Returns the new nodes, the fused one last, and the new place of each output of the `parts`.

    `selector` is the dtype of their first input. The members must agree on its value at every step.
    """
    first = parts[0]
    if any(part.op != first.op or len(part.bodies) != len(first.bodies) for part in parts):
        raise invalid(
            "the members of a collective are in different loops, branches or calls; nest them all alike"
        )
    if any(node.op == ops.RECURSE for part in parts for body in part.bodies for node in body.walk()):
        raise unimplemented("a recursive function cannot hold a collective; write it as a loop")
    shared_inputs = int(first.op in _SELECTS)
    shared_outputs = int(first.op == ops.WHILE)
    checks = []
    if shared_inputs:
        assert selector is not None
        checks.append(_agreed(first, [part.inputs[0] for part in parts], selector))
    old_outputs = [ref for part in parts for ref in part.outputs[shared_outputs:]]
    fused = replace(
        first,
        inputs=(
            *(check.outputs[0] for check in checks),
            *(ref for part in parts for ref in part.inputs[shared_inputs:]),
        ),
        dtypes=(
            *first.dtypes[:shared_outputs],
            *(dtype for part in parts for dtype in part.dtypes[shared_outputs:]),
        ),
        after=tuple(dict.fromkeys(name for part in parts for name in part.after)),
        bodies=tuple(_side_by_side(first, same) for same in zip(*(part.bodies for part in parts))),
    )
    moved = dict(zip(old_outputs, fused.outputs[shared_outputs:]))
    moved.update((ref, fused.outputs[0]) for part in parts for ref in part.outputs[:shared_outputs])
    return [*checks, fused], moved


def _side_by_side(owner: Node, bodies: Sequence[Graph]) -> Graph:
    shared = int(owner.op == ops.WHILE)
    condition = [Arg("condition", arg.dtype) for arg in bodies[0].args[:shared]]
    copies = [
        prefixed(body, f"{index}/", {arg.name: "condition" for arg in body.args[:shared]})
        for index, body in enumerate(bodies)
    ]
    checks = [_agreed(owner, [copy.results[0] for copy in copies], arg.dtype) for arg in condition]
    return Graph(
        (*condition, *(arg for copy in copies for arg in copy.args[shared:])),
        (*(node for copy in copies for node in copy.nodes), *checks),
        (*(check.outputs[0] for check in checks), *(ref for copy in copies for ref in copy.results[shared:])),
    )


def _agreed(owner: Node, refs: Sequence[Ref], dtype: DType) -> Node:
    attrs = {"T": dtype, "N": len(refs), "what": f"{_SELECTS[owner.op]} that holds a collective"}
    return Node(
        f"{owner.name}:agreed",
        ops.AGREE,
        tuple(refs),
        (dtype,),
        attrs,
        origin=owner.origin,
        device=owner.device,
    )
