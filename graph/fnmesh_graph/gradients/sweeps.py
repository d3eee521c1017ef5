"""The reverse and the forward sweep over the nodes of one body."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from fnmesh_graph.gradients import activity, registry, rows
from fnmesh_graph.gradients.body import Body, Value
from fnmesh_graph.gradients.functions import Functions
from fnmesh_graph.gradients.kernel_op import through_kernel
from fnmesh_graph.gradients.registry import Gradients, Site, Tangents
from fnmesh_graph.gradients.rows import Gradient
from fnmesh_graph.graph import Node, Ref
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid, unimplemented


def pull_back(
    functions: Functions,
    body: Body,
    seeds: Iterable[tuple[Value, Value]],
    wrt: Sequence[Value],
    start: int = 0,
) -> list[Gradient | None]:
    """Returns the gradients of `wrt`, given pairs of a tensor and its gradient, through the nodes from
    `start` on.
    """
    nodes, pairs = body.nodes[start:], list(seeds)
    live = activity.live(functions, body, nodes, (x.ref for x in wrt), (y.ref for y, _ in pairs))
    parts: dict[Ref, list[Gradient]] = defaultdict(list)
    for value, seed in pairs:
        if value.ref in live:
            parts[value.ref].append(seed)

    def total(value: Value) -> Gradient | None:
        return rows.total(parts[value.ref], value) if value.ref in parts else None

    for node in reversed(nodes):
        if not any(ref in parts for ref in node.outputs):
            continue
        with _visiting(functions, body, node, live) as site:
            given = [total(output) for output in site.outputs]
            if registry.rule_name(node) not in registry.TAKES_ROWS:
                given = [g and rows.dense(g, output) for g, output in zip(given, site.outputs)]
            for i, found in enumerate(_gradient_rule(node)(site, *given)):
                if found and i in site.wanted:
                    _check_dtype(found, site.inputs[i], i)
                    parts[node.inputs[i]].append(found)
    return [total(value) for value in wrt]


def push_forward(
    functions: Functions, body: Body, seeds: Iterable[tuple[Value, Value]], of: Sequence[Value]
) -> list[Value | None]:
    """Returns the tangents of `of`, given pairs of a tensor and its tangent."""
    tangents = {value.ref: seed for value, seed in seeds}
    live = activity.live(functions, body, body.nodes, tangents, (y.ref for y in of))
    # A loop takes the tangents of its inputs, so each tangent is computed right after its value.
    nodes, body.nodes = body.nodes, []
    for node in nodes:
        body.nodes.append(node)
        given = [tangents.get(ref) if ref in live else None for ref in node.inputs]
        if any(given) and live.intersection(node.outputs):
            with _visiting(functions, body, node, live) as site:
                found = registry.TANGENTS.get(registry.rule_name(node), _transposed)(site, *given)
            tangents.update((ref, t) for ref, t in zip(node.outputs, found) if t and ref in live)
    return [tangents.get(value.ref) for value in of]


def as_if(op: Site, formula: Callable[..., Value], gradient: Value) -> Gradients:
    """Returns the gradients of a node that computes the same as a formula of differentiable ops."""
    start = len(op.body.nodes)
    # Copies, since one tensor may be two of the inputs.
    inputs = [value.apply("Identity") for value in op.inputs]
    result = formula(*inputs)
    found = pull_back(
        op.functions, op.body, [(result, gradient)], [inputs[i] for i in op.wanted], start + len(inputs)
    )
    by_input = dict(zip(op.wanted, found))
    return [by_input.get(i) for i in range(len(inputs))]


def _transposed(op: Site, *tangents: Value | None) -> Tangents:
    """Derives a forward rule from a reverse one.

    A reverse rule is linear in the gradients that it gets. Its gradient in them is the forward rule.
    """
    probes = {i: op.outputs[i].zeros() for i in op.needed}
    start = len(op.body.nodes)
    found = _gradient_rule(op.node)(op, *(probes.get(i) for i in range(len(op.outputs))))
    seeds = [(rows.dense(g, x), t) for g, x, t in zip(found, op.inputs, tangents) if g and t]
    pulled = dict(zip(probes, pull_back(op.functions, op.body, seeds, list(probes.values()), start)))
    return [(g := pulled.get(i)) and rows.dense(g, output) for i, output in enumerate(op.outputs)]


@contextmanager
def _visiting(functions: Functions, body: Body, node: Node, live: set[Ref]) -> Iterator[Site]:
    inputs, outputs = ([body.value(ref) for ref in refs] for refs in (node.inputs, node.outputs))
    wanted, needed = (
        [i for i, ref in enumerate(refs) if ref in live] for refs in (node.inputs, node.outputs)
    )
    try:
        with body.beside(node):
            yield Site(functions, body, node, inputs, outputs, wanted, needed)
    except Error as error:
        raise node.origin.blame(error) from None


def _gradient_rule(node: Node) -> Callable[..., Gradients]:
    name = registry.rule_name(node)
    if name != node.op and name not in registry.GRADIENTS:
        raise unimplemented(
            f"the node has the custom gradient {name!r}, whose rule stayed in Python; "
            "move that computation into a function and give it a gradient with `set_gradient`, "
            "or take the gradient with TensorFlow before registering"
        )
    return registry.GRADIENTS.get(name, through_kernel)


def _check_dtype(gradient: Gradient, of: Value, position: int) -> None:
    if of.dtype not in (gradient.dtype, dtypes.RESOURCE):
        raise invalid(
            f"the gradient of input {position} must be {dtypes.name(of.dtype)}, "
            f"but its rule gives {dtypes.name(gradient.dtype)}"
        )
