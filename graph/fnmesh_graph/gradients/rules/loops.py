"""Loops. Reverse mode pushes each step's residuals on tensor lists, and a second loop pops them."""

from collections.abc import Sequence

from fnmesh_graph import ops
from fnmesh_graph.attrs import Callee
from fnmesh_graph.gradients import activity, rows
from fnmesh_graph.gradients.body import INT32, INT64, Body, Value
from fnmesh_graph.gradients.registry import Gradients, Site, Tangents, filled, gradient, tangent
from fnmesh_graph.gradients.residuals import Residuals
from fnmesh_graph.gradients.rows import Gradient, Rows
from fnmesh_graph.gradients.sweeps import pull_back, push_forward
from fnmesh_protos.dtypes import RESOURCE, VARIANT, DType
from fnmesh_protos.errors import unimplemented


def _live_values(op: Site) -> tuple[list[int], list[int]]:
    """Returns the positions on a differentiated path at some step: those that change, and those
    that do not.
    """
    links, fixed = activity.links(op.functions, op.node), op.functions.invariants(op.attrs["body"])
    sources = activity.mask(op.wanted)
    live = [i for i, link in enumerate(links) if link & sources and any(links[j] >> i & 1 for j in op.needed)]
    carried = [i for i in live if i not in fixed]
    if any(op.inputs[i].dtype == RESOURCE for i in carried):
        raise unimplemented("which variable a handle stands for cannot depend on a loop")
    return carried, [i for i in live if i in fixed and i in op.wanted]


def _widen(op: Site, step: Callee, initial: Sequence[Value]) -> list[Value]:
    """Makes the loop carry more values, and returns their last ones."""
    cond, args, results = op.functions.open(op.attrs["cond"])
    wider = op.functions.define(
        cond.graph([*args, *cond.args(initial)], results), op.attrs["cond"].name, "wide"
    )
    return op.body.widen(op.node, initial, [value.dtype for value in initial], body=step, cond=wider)


def _empty_list(body: Body, dtype: DType) -> Value:
    return body.emit("EmptyTensorList", -1, -1, element_dtype=dtype)


@tangent(*ops.WHILES)
def loop_tangent(op: Site, *tangents: Value | None) -> Tangents:
    carried, fixed = _live_values(op)
    fixed = [i for i in fixed if tangents[i]]
    with op.body.before(op.node):
        initial = [tangents[i] or op.inputs[i].zeros() for i in carried + fixed]
    step, args, results = op.functions.open(op.attrs["body"])
    seeds, changed = step.args(initial), [results[i] for i in carried]
    found = push_forward(op.functions, step, zip([args[i] for i in carried + fixed], seeds), changed)
    graph = step.graph([*args, *seeds], [*results, *filled(found, changed), *seeds[len(carried) :]])
    last = dict(zip(carried, _widen(op, op.functions.define(graph, op.attrs["body"].name, "jvp"), initial)))
    return [last.get(i) for i in range(len(op.outputs))]


@gradient(*ops.WHILES)
def loop_gradient(op: Site, *gradients: Value | None) -> Gradients:
    carried, fixed = _live_values(op)
    step, args, results = op.functions.open(op.attrs["body"])
    invariants = {args[i].ref: op.inputs[i] for i in sorted(op.functions.invariants(op.attrs["body"]))}
    residuals = Residuals(op, step, args, invariants)
    seeds = step.args(results[i] for i in carried)
    found = pull_back(
        op.functions, step, zip([results[i] for i in carried], seeds), [args[i] for i in carried + fixed]
    )
    earlier = [rows.dense(g, args[i]) if g else args[i].zeros() for i, g in zip(carried, found)]
    terms = {i: g for i, g in zip(fixed, found[len(carried) :]) if g}
    residuals.settle([*earlier, *(value for term in terms.values() for value in rows.flattened(term))])

    steps, *stacks = _record(op, step, args, results, residuals)
    last = [gradients[i] or op.outputs[i].zeros() for i in carried]
    sums = [value for i, term in terms.items() for value in _empty_sum(term, op.inputs[i])]
    initial = [steps, *last, *sums, *stacks, *residuals.captured.values()]
    gathers = [isinstance(term, Rows) for term in terms.values() for _ in rows.flattened(term)]
    back = _backward_step(op, initial, seeds, gathers, residuals)
    finals = iter(op.body.emit_all("While", initial, body=back, cond=_steps_remain(op, initial))[1:])

    totals: dict[int, Gradient] = {i: next(finals) for i in carried}
    for i, term in terms.items():
        totals[i] = (
            _joined(next(finals), next(finals), term.dtype, op.inputs[i])
            if isinstance(term, Rows)
            else next(finals)
        )
    return [totals.get(i) for i in range(len(op.inputs))]


def _record(
    op: Site, step: Body, args: Sequence[Value], results: Sequence[Value], residuals: Residuals
) -> list[Value]:
    """Makes the forward loop count its steps and stack its residuals."""
    count, stacks = step.arg(INT32), [step.arg(VARIANT) for _ in residuals.saved]
    pushed = []
    for stack, value in zip(stacks, residuals.saved):
        with step.beside(step.producer(value.ref)):
            pushed.append(stack.apply("TensorListPushBack", value))
    graph = step.graph([*args, count, *stacks], [*results, count + 1, *pushed], residuals.effects)
    with op.body.before(op.node):
        initial = [
            op.body.constant(0, INT32),
            *(_empty_list(op.body, value.dtype) for value in residuals.saved),
        ]
    return _widen(op, op.functions.define(graph, op.attrs["body"].name, "forward"), initial)


def _backward_step(
    op: Site, initial: Sequence[Value], seeds: Sequence[Value], gathers: Sequence[bool], residuals: Residuals
) -> Callee:
    """Builds the body of the backward loop.

    `gathers` says of each sum whether it is a list of rows or ids, rather than a dense total.
    """
    body = Body()
    args = body.args(initial)
    remaining = iter(args[1:])
    given = {seed.ref: next(remaining) for seed in seeds}
    sums = [next(remaining) for _ in gathers]
    stacks = []
    for value in residuals.saved:
        with body.beside(value.body.producer(value.ref)):
            stack, given[value.ref] = body.emit_all(
                "TensorListPopBack", next(remaining), -1, element_dtype=value.dtype
            )
        stacks.append(stack)
    captured = list(remaining)
    found = residuals.replay(body, given | dict(zip(residuals.captured, captured)))
    added = []
    for total, term, is_list in zip(sums, found[len(seeds) :], gathers):
        with body.beside(body.producer(term.ref)):
            added.append(
                total.apply("TensorListPushBack", term) if is_list else body.emit("AddN", [total, term])
            )
    graph = body.graph(args, [args[0] - 1, *found[: len(seeds)], *added, *stacks, *captured])
    return op.functions.define(graph, op.attrs["body"].name, "backward")


def _steps_remain(op: Site, initial: Sequence[Value]) -> Callee:
    body = Body()
    args = body.args(initial)
    return op.functions.define(body.graph(args, [args[0].apply("Greater", 0)]), "steps", "remain")


def _empty_sum(term: Gradient, of: Value) -> list[Value]:
    if isinstance(term, Rows):
        return [_empty_list(of.body, value.dtype) for value in term]
    return [of.zeros(term.dtype)]


def _joined(ids: Value, values: Value, dtype: DType, table: Value) -> Rows:
    return Rows(
        ids.apply("TensorListConcatV2", [-1], [], element_dtype=INT64),
        values.apply("TensorListConcatV2", rows.shape_of_rows(-1, table), [], element_dtype=dtype),
    )
