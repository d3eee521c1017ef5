"""If and Case. The gradient is a second branch on the same condition."""

from collections.abc import Sequence
from typing import Any

from fnmesh_graph import ops
from fnmesh_graph.attrs import Callee
from fnmesh_graph.gradients import rows
from fnmesh_graph.gradients.body import Body, Value
from fnmesh_graph.gradients.functions import BRANCHES, branches
from fnmesh_graph.gradients.registry import Gradients, Site, Tangents, filled, gradient, tangent
from fnmesh_graph.gradients.residuals import Residuals
from fnmesh_graph.gradients.rows import Gradient, Rows
from fnmesh_graph.gradients.sweeps import pull_back, push_forward
from fnmesh_protos.dtypes import RESOURCE, STRING, VARIANT, DType
from fnmesh_protos.errors import unimplemented


def _as_attrs(op: Site, callees: Sequence[Callee]) -> dict[str, Any]:
    if op.node.op in ops.CASES:
        return {"branches": tuple(callees)}
    return {"then_branch": callees[0], "else_branch": callees[1]}


def _refuse_handles(op: Site) -> None:
    if any(op.outputs[i].dtype == RESOURCE for i in op.needed):
        raise unimplemented("a variable's handle that a branch returns has no gradient; return its value")


@tangent(*BRANCHES)
def branch_tangent(op: Site, _: Value | None, *tangents: Value | None) -> Tangents:
    _refuse_handles(op)
    given = {i: t for i, t in enumerate(tangents) if t}
    callees = []
    for branch in branches(op.node):
        body, args, results = op.functions.open(branch)
        seeds, needed = body.args(given.values()), [results[i] for i in op.needed]
        found = push_forward(op.functions, body, zip([args[i] for i in given], seeds), needed)
        graph = body.graph([*args, *seeds], [*results, *filled(found, needed)])
        callees.append(op.functions.define(graph, branch.name, "jvp"))
    types = [op.outputs[i].dtype for i in op.needed]
    added = dict(
        zip(op.needed, op.body.widen(op.node, list(given.values()), types, **_as_attrs(op, callees)))
    )
    return [added.get(i) for i in range(len(op.outputs))]


class _Branch:
    """One branch with its gradient added."""

    def __init__(self, op: Site, callee: Callee, given: Sequence[int]) -> None:
        self.name = callee.name
        self.body, self.args, self.results = op.functions.open(callee)
        operands = {arg.ref: value for arg, value in zip(self.args, op.inputs[1:])}
        self.residuals = Residuals(op, self.body, self.args, operands)
        self.seeds = self.body.args(self.results[i] for i in given)
        wanted = [i for i in op.wanted if i]
        pairs = zip([self.results[i] for i in given], self.seeds)
        self.found = dict(
            zip(wanted, pull_back(op.functions, self.body, pairs, [self.args[i - 1] for i in wanted]))
        )

    def gradient_like(self, position: int, model: Gradient) -> list[Value]:
        found, arg = self.found[position], self.args[position - 1]
        if isinstance(model, Rows):
            return rows.flattened(found or rows.no_rows(arg, model.dtype))
        return [rows.dense(found, arg) if found else arg.zeros(model.dtype)]


@gradient(*BRANCHES)
def branch_gradient(op: Site, *gradients: Value | None) -> Gradients:
    _refuse_handles(op)
    given = {i: g for i, g in enumerate(gradients) if g}
    each = [_Branch(op, callee, list(given)) for callee in branches(op.node)]
    # All branches must give an input's gradient in one form, which is rows only if none of them is dense.
    models: dict[int, Gradient] = {}
    for i in each[0].found:
        if found := [g for branch in each if (g := branch.found[i])]:
            models[i] = min(found, key=lambda g: isinstance(g, Rows))
    for branch in each:
        branch.residuals.settle(
            [value for i, model in models.items() for value in branch.gradient_like(i, model)]
        )

    saved = iter(_record(op, each))
    passed = [{**{v.ref: next(saved) for v in b.residuals.saved}, **b.residuals.captured} for b in each]
    values = [*given.values(), *(value for own in passed for value in own.values())]
    operands = {value.ref: value for value in values}
    callees = []
    for branch, own in zip(each, passed):
        body = Body()
        args = dict(zip(operands, body.args(operands.values())))
        own.update(zip((seed.ref for seed in branch.seeds), given.values()))
        results = branch.residuals.replay(body, {ref: args[value.ref] for ref, value in own.items()})
        callees.append(op.functions.define(body.graph(list(args.values()), results), branch.name, "backward"))
    types = tuple(value.dtype for model in models.values() for value in rows.flattened(model))
    kind = "Case" if op.node.op in ops.CASES else "If"
    outputs = iter(
        op.body.emit_all(kind, op.inputs[0], list(operands.values()), Tout=types, **_as_attrs(op, callees))
    )
    totals = {
        i: Rows(next(outputs), next(outputs)) if isinstance(model, Rows) else next(outputs)
        for i, model in models.items()
    }
    return [totals.get(i) for i in range(len(op.inputs))]


def _record(op: Site, each: Sequence[_Branch]) -> list[Value]:
    """Makes the forward node return the residuals of every branch, with blanks for those not taken."""
    saved = [value for branch in each for value in branch.residuals.saved]
    if not saved:
        return []
    callees = []
    for branch in each:
        extra = [value if value.body is branch.body else _blank(branch.body, value.dtype) for value in saved]
        graph = branch.body.graph(branch.args, [*branch.results, *extra], branch.residuals.effects)
        callees.append(op.functions.define(graph, branch.name, "forward"))
    return op.body.widen(op.node, [], [value.dtype for value in saved], **_as_attrs(op, callees))


def _blank(body: Body, dtype: DType) -> Value:
    return (
        body.emit("OptionalNone") if dtype == VARIANT else body.constant(b"" if dtype == STRING else 0, dtype)
    )
