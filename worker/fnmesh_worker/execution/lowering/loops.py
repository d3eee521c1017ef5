"""Lowers a While to ONNX's Loop, which takes any number of steps and sees a cancellation at each."""

from collections.abc import Callable, Sequence
from typing import Any

from fnmesh_graph.graph import Graph
from fnmesh_worker.execution.lowering import recurrent_layers
from fnmesh_worker.execution.lowering.loop_body import Body, LoopVariable, carry
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import BUILDER, NoFormError, Subgraph
from fnmesh_worker.onnx.lists import SymbolicList
from fnmesh_worker.onnx.values import (
    BOOL,
    INT64,
    Value,
    as_vector,
    constant,
    emit_many,
    placeholder,
    require,
)

# A body is lowered again whenever it proves a guess wrong, so the work multiplies with each level.
_MOST_NESTING = 4
_MOST_GUESSES = 8


def lower_loop(
    graph: Graph, inputs: Sequence[Any], lower: Callable[[Graph, Sequence[Any]], list[Any]]
) -> list[Any]:
    builder = BUILDER.get()
    if sum(not scope.is_branch for scope in builder.scope.outwards()) > _MOST_NESTING:
        raise NoFormError("its loops are nested too deeply")
    # The first value is the condition, which is true in every step and false at the end.
    carried = {i: carry(value) for i, value in enumerate(inputs) if i and not graph.passes_through(i)}
    within = [constant(True), *inputs[1:]]
    for _ in range(_MOST_GUESSES):
        with builder.nested(is_branch=False) as scope:
            body = Body(scope)
            results = lower(
                graph, [carried[i].enter(body) if i in carried else x for i, x in enumerate(within)]
            )
            agreements = [value.agrees(body, results[i]) for i, value in carried.items()]
        if all(agreements):
            break
    else:
        raise NoFormError("the shapes of the loop's values do not settle")
    require(inputs[0].ndim == results[0].ndim == 0)
    if any(isinstance(results[i], SymbolicList) and results[i].writes for i in carried):
        require(inputs[0])  # without a step, nothing tells the shape of the items
    # The checks that are the same at every step move out of the loop.
    body.outer.conditions.update({check: None for check in scope.conditions if body.is_invariant(check)})
    scope.conditions = {check: None for check in scope.conditions if not body.is_invariant(check)}
    if not (builder.fuses_loops and recurrent_layers.fuse(body, inputs[0], results[0])):
        _build(body, inputs[0], results[0])
    return [
        constant(False),
        *(carried[i].leave(body) if i in carried else inputs[i] for i in range(1, len(inputs))),
    ]


def _build(body: Body, starts: Value, goes_on: Value) -> None:
    passed = None
    with BUILDER.get().within(body.scope):
        body.slots.append(LoopVariable(constant([0], INT64), body.counter, as_vector(body.step + 1)))
        if body.scope.conditions:
            # A loop must not go on past a failed check, since it might then never end.
            passed = LoopVariable(constant(True), placeholder(BOOL, []), arrays.all_hold())
            body.slots.append(passed)
            goes_on &= passed.result
        subgraph = Subgraph(
            body.scope,
            [placeholder(INT64, []), placeholder(BOOL, []), *(slot.arg for slot in body.slots)],
            [goes_on, *(slot.result for slot in body.slots), *body.collected],
            optional=len(body.collected),
        )
    outputs = emit_many(
        "Loop",
        [None, starts & arrays.all_passed(), *(slot.initial for slot in body.slots)],
        [(slot.arg.dtype, body.outer_shape(slot.arg)) for slot in body.slots]
        + [(value.dtype, None) for value in body.collected],
        body=subgraph,
    )
    body.finals = {slot.arg: output for slot, output in zip(body.slots, outputs)}
    for value, output in zip(body.collected, outputs[len(body.slots) :]):
        body.stacks[value] = output.with_shape([body.steps, *body.outer_shape(value)])
    if passed is not None:
        require(body.finals[passed.arg])
