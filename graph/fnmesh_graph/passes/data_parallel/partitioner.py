"""Rewrites each node of a step for one replica, loops and branches included."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fnmesh_graph import ops, signatures
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.constants import small_constant
from fnmesh_graph.passes.data_parallel import sizes
from fnmesh_graph.passes.data_parallel.builder import (
    BOOL,
    EXTENT,
    EXTENT_REF,
    FROM_ALL,
    ONCE,
    RULES,
    SOURCES,
    WHOLE,
    Builder,
    Layout,
    Output,
    UnsplittableListError,
    Value,
    local_hint,
)
from fnmesh_graph.passes.data_parallel.list_rules import merged
from fnmesh_graph.passes.shards.products import PRODUCTS
from fnmesh_protos import tensors
from fnmesh_protos.dtypes import RESOURCE, VARIANT
from fnmesh_protos.errors import unimplemented

_LOOKUPS = frozenset({"ResourceGather", "GatherV2", "Gather"})
# The attribute of a loop or a branch that lists which of its inputs, and of its outputs, exist once.
SINGLES = "singles"
_MAX_PASSES = 12


def partition(builder: Builder, graph: Graph, args: Sequence[Value]) -> list[Value]:
    """Adds a graph's nodes to the builder, and returns its results."""
    values = {Ref(arg.name): replace(value, ref=Ref(arg.name)) for arg, value in zip(graph.args, args)}
    builder.dtypes.update((Ref(arg.name), arg.dtype) for arg in graph.args)
    used = {name for node in graph.nodes for name in node.sources} | {ref.name for ref in graph.results}
    for node in graph.nodes:
        builder.node, inputs = builder.rewritten[node.name] = node, [values[ref] for ref in node.inputs]
        values.update(zip(node.outputs, _rewrite(builder, node, inputs)))
        if node.name not in used or node.op == "PrintV2" or (node.bodies and _has_effects(node)):
            builder.effects.append(node.name)
    return [values[ref] for ref in graph.results]


def _has_effects(node: Node) -> bool:
    return any(not inner.dtypes for body in node.bodies for inner in body.walk())


def _rewrite(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if node.op == ops.WHILE:
        return _loop(builder, node, inputs)
    if node.bodies and not any(inner.op == ops.RECURSE for inner in node.bodies[0].walk()):
        return _branch(builder, node, inputs)
    layouts = {value.layout for value in inputs}
    is_single = Layout.SINGLE in layouts
    has_rule = node.op in RULES and (node.op in _LOOKUPS or not is_single)
    applies = has_rule and (node.op in SOURCES or layouts - {Layout.WHOLE})
    if applies and (outputs := RULES[node.op](builder, *inputs)) is not None:
        return _with_ints(builder, node, inputs, outputs)
    states = {value.layout for value in inputs if builder.dtypes[value.ref] == RESOURCE}
    if len(states) > 1:
        raise node.origin.blame(
            unimplemented(
                f"{node.op} cannot take both a sharded variable and a replicated one; shard them alike"
            )
        )
    if (is_single and Layout.WHOLE not in states) or (not states and _is_unrepeatable(node)):
        forms = [
            _form_of_single(node, inputs, index) if is_single else WHOLE for index in range(len(node.dtypes))
        ]
        outputs = builder.local(inputs, {}, *forms, attrs={**node.attrs, ONCE: True})
    else:
        outputs = builder.local(inputs, {}, *[WHOLE] * len(node.dtypes))
    assert outputs is not None
    return _with_ints(builder, node, inputs, outputs)


def _is_unrepeatable(node: Node) -> bool:
    """Returns whether the replicas would each get another result from a node, or each repeat its effect."""
    is_pure = node.op in ("Assert", "CheckNumerics", "CheckNumericsV2") or node.op.startswith("Stateless")
    return not is_pure and RESOURCE not in node.dtypes and signatures.signature(node.op).is_stateful


def _form_of_single(node: Node, inputs: Sequence[Value], index: int) -> Output:
    """What is small goes to every replica. What may be as large as a sharded variable stays with it."""
    is_small = (
        node.op in (*ops.SHAPE_READERS, *_LOOKUPS, "VariableShape")
        or node.shapes[index : index + 1] == ((),)
        or (node.op in PRODUCTS and inputs[0].layout is not Layout.SINGLE)
    )
    return WHOLE if is_small and node.dtypes[index] != RESOURCE else Output(Layout.SINGLE)


def _with_ints(
    builder: Builder, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]
) -> Sequence[Value]:
    """Adds the elements of outputs that are shapes, or are computed from shapes."""
    if not outputs or any(value.layout is not Layout.WHOLE for value in outputs):
        return outputs
    found: Sequence[sizes.Ints | None] | None = None
    if node.op == "Const":
        shape = tensors.declared(node.attrs["value"])[1]
        small = small_constant(outputs[0].ref, {node.name: node}) if node.dtypes[0].kind == "i" else None
        return [replace(outputs[0], dims=tuple(shape), ints=None if small is None else small.astype(object))]
    if node.op == "BroadcastGradientArgs":
        return _reduced_axes([builder.ints(value) for value in inputs], outputs)
    if node.op in ops.SHAPE_READERS:
        read = {"Size": sizes.product, "Rank": len}.get(node.op, list)
        found = [None if value.dims is None else np.array(read(value.dims), object) for value in inputs]  # type: ignore[operator]
    elif sizes.can_evaluate(node.op) and node.dtypes[0].kind == "i":
        given = [builder.ints(value) for value in inputs]
        found = None if any(ints is None for ints in given) else sizes.evaluate(node, given)
    return [
        value if ints is None else replace(value, ints=builder.with_symbols(ints, value.ref), dims=ints.shape)
        for value, ints in zip(outputs, found or [None] * len(outputs))
    ]


def _reduced_axes(shapes: Sequence[sizes.Ints | None], outputs: Sequence[Value]) -> Sequence[Value]:
    known = [shape.tolist() for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return outputs
    padded = ([1] * (max(map(len, known)) - len(shape)) + shape for shape in known)
    return [
        replace(
            value, reduces=tuple(n == 1 if isinstance(n, int) or sizes.is_batch(n) else None for n in shape)
        )
        for value, shape in zip(outputs, padded)
    ]


# Loops and branches.


def _loop(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """Finds a layout for each value that the body gives back as it took it."""
    (body,) = node.bodies
    starts = [_settled(builder, value) for value in inputs]
    carried = starts
    for _ in range(_MAX_PASSES):
        inner = _nested(builder, node, 0)
        inner.carried = {Ref(arg.name) for i, arg in enumerate(body.args) if not body.passes_through(i)}
        results = partition(inner, body, carried)
        results[0] = _settled(inner, results[0])
        joined = [
            _joined(node, i, start if start.layout is Layout.EMPTY else old, new)
            for i, (start, old, new) in enumerate(zip(starts, carried, results))
        ]
        joined[0] = replace(joined[0], layout=Layout.WHOLE)  # the condition
        if all(map(_is_same, carried, joined)):
            break
        carried = joined
    else:
        raise UnsplittableListError
    builder.is_provisional |= inner.is_provisional
    if inner.is_provisional and not builder.scope:
        raise UnsplittableListError
    refs = [_converted(inner, result, wanted) for result, wanted in zip(results, carried)]
    args = [replace(arg, shape=local_hint(arg.shape, value)) for arg, value in zip(body.args, carried)]
    split_body = inner.finish(args, refs)
    if any(FROM_ALL in own.attrs for own in split_body.walk()) and _is_light(body, starts):
        # Gathering its inputs once takes less time than an exchange in every step.
        return builder.local(starts, {}, *[WHOLE] * len(node.dtypes)) or ()
    given = [_converted(builder, start, wanted) for start, wanted in zip(starts, carried)]
    return _control_flow(builder, node, given, [split_body], carried, carried)


def _is_light(body: Graph, inputs: Sequence[Value]) -> bool:
    """Returns whether a loop has only tensors and no products, so that every replica may run all of it."""
    return (
        all(value.layout in (Layout.WHOLE, Layout.ROWS) for value in inputs)
        and not any(arg.dtype in (RESOURCE, VARIANT) for arg in body.args)
        and not any(
            node.op in (ops.RECURSE, *ops.CONTRACTIONS)
            or "Conv" in node.op
            or (not node.bodies and _is_unrepeatable(node))
            for node in body.walk()
        )
    )


def _branch(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    selectors = [builder.whole(value) for value in inputs[: node.op == ops.CASE]]
    operands = [_settled(builder, value) for value in inputs[len(selectors) :]]
    inners = [_nested(builder, node, index) for index in range(len(node.bodies))]
    results = [partition(inner, body, operands) for inner, body in zip(inners, node.bodies)]
    outputs = list(results[0])
    for others in results[1:]:
        outputs = [_joined(node, i, *pair) for i, pair in enumerate(zip(outputs, others))]
    builder.is_provisional |= any(inner.is_provisional for inner in inners)
    if builder.is_provisional and not builder.scope:
        raise UnsplittableListError
    bodies = [
        inner.finish(body.args, [_converted(inner, *pair) for pair in zip(own, outputs)])
        for inner, body, own in zip(inners, node.bodies, results)
    ]
    return _control_flow(
        builder, node, [*selectors, *(value.ref for value in operands)], bodies, operands, outputs
    )


def _nested(builder: Builder, node: Node, index: int) -> Builder:
    return Builder(
        builder.count, builder.splits_lists, f"{builder.scope}/{node.name}/{index}", builder.fixed_rows
    )


def _control_flow(
    builder: Builder,
    node: Node,
    inputs: Sequence[Ref],
    bodies: Sequence[Graph],
    args: Sequence[Value],
    outputs: Sequence[Value],
) -> list[Value]:
    """Adds a loop or a branch, and passes it the batch's extent if it needs that."""
    shapes = tuple(map(local_hint, node.shapes, outputs))
    singles = tuple(tuple(value.layout is Layout.SINGLE for value in own) for own in (args, outputs))
    new = replace(
        node,
        inputs=tuple(inputs),
        bodies=tuple(bodies),
        shapes=shapes,
        attrs={**node.attrs, SINGLES: singles},
    )
    if any(EXTENT_REF in inner.inputs for body in bodies for inner in body.nodes):
        back = (EXTENT_REF,) * (node.op == ops.WHILE)
        new = replace(
            new,
            inputs=(*new.inputs, EXTENT_REF),
            dtypes=new.dtypes + (BOOL,) * len(back),
            bodies=tuple(
                replace(body, args=(*body.args, EXTENT), results=body.results + back) for body in bodies
            ),
        )
    builder.append(new)
    return [replace(value, ref=ref) for value, ref in zip(outputs, node.outputs)]


def _settled(builder: Builder, value: Value) -> Value:
    """Sums a partial value, so that no step of a loop, and no branch, has to."""
    if value.layout is not Layout.PARTIAL:
        return value
    return replace(value, ref=builder.whole(value), layout=Layout.WHOLE)


def _joined(node: Node, index: int, first: Value, second: Value) -> Value:
    """Returns the layout that suits both of two values, with what is known of both."""
    layouts = {first.layout, second.layout}
    name = f"{node.name}:{index}"
    if Layout.EMPTY in layouts:
        return second if first.layout is Layout.EMPTY else first
    if len(layouts) == 1 and first.axis == second.axis:
        return merged(first, second, name)
    if node.dtypes[index] == VARIANT or Layout.LOCAL_SHAPE in layouts:
        raise UnsplittableListError
    # A loop may start from a whole value, such as zeros, and go on with rows or with a partial sum.
    if node.op == ops.WHILE and first.layout is Layout.WHOLE:
        return replace(second, ints=None)
    if node.op == ops.WHILE and second.layout is Layout.WHOLE:
        return first
    return Value(first.ref, Layout.SINGLE if Layout.SINGLE in layouts else Layout.WHOLE, None)


def _is_same(first: Value, second: Value) -> bool:
    known = [
        (
            value.layout,
            value.axis,
            value.dims,
            None if value.ints is None else value.ints.tolist(),
            value.reduces,
        )
        for value in (first, second)
    ]
    return known[0] == known[1]


def _converted(builder: Builder, value: Value, wanted: Value) -> Ref:
    if value.layout is Layout.EMPTY or (value.layout, value.axis) == (wanted.layout, wanted.axis):
        return value.ref
    if wanted.layout is Layout.PARTIAL:
        return builder.partial(value)
    return builder.rows(value, wanted.axis) if wanted.is_split else builder.whole(value)
