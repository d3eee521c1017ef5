"""A graph under construction, whose loops and branches may use the values around them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.gradients.body import INT64, Body, Value
from fnmesh_graph.graph import Node, Origin, Variation
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import unimplemented

BOOL = np.dtype(bool)
Values: TypeAlias = Sequence[Value]


def only_tensors(items: Sequence[Any]) -> Values:
    if not all(isinstance(item, Value) for item in items):
        raise unimplemented(
            "a dataset or an iterator cannot be a result, the outcome of a loop or a branch, or an element "
            "that is batched or kept for later; use it up where it is made, or flatten it with flat_map"
        )
    return items


class Scope(Body):
    """A value of an enclosing scope becomes an argument of this one when it is first used."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self.origin = origin  # what errors in the added nodes name
        self.captured: dict[Value, Value] = {}
        self._local: dict[tuple[Body, Any], Value] = {}

    def local(self, value: Value) -> Value:
        if value.body is self:
            return value
        if (key := (value.body, value.ref)) not in self._local:
            self._local[key] = self.captured[value] = self.arg(value.dtype, "captured")
        return self._local[key]

    def add(self, node: Node) -> Node:
        if not any(node.origin):
            node = replace(node, origin=self.origin)
        return super().add(node)

    def emit_all(self, op: str, *inputs: Any, **attrs: Any) -> list[Value]:
        def localized(given: Any) -> Any:
            if isinstance(given, list):
                return [*map(localized, given)]
            return self.local(given) if isinstance(given, Value) else given

        return super().emit_all(op, *map(localized, inputs), **attrs)

    def effect(self, op: str, *inputs: Any, **attrs: Any) -> Values:
        outputs = self.emit_all(op, *inputs, **attrs)
        self.effects.append(self.nodes[-1].name)
        return outputs

    def require(self, condition: Value, message: str) -> None:
        text = self.constant(tensors.strings([message.encode()], ()), dtypes.STRING)
        self.effect("Assert", condition, [text])

    def integer(self, number: int) -> Value:
        return self.constant(number, INT64)

    def flag(self, truth: bool) -> Value:
        return self.constant(truth, BOOL)

    def counter(self) -> Value:
        """Returns the handle of a variable that lives as long as the call, and starts at zero."""
        handle = self.emit(ops.VARIABLE_HANDLE, dtype=INT64, shape=(), shared_name=ops.ANONYMOUS)
        self.effect("AssignVariableOp", handle, self.integer(0))
        return handle

    def advance(self, counter: Value) -> Value:
        """Adds one to a counter, and returns the value that it had before."""
        before = self.emit("ReadVariableOp", counter, dtype=INT64)
        self.effect("AssignVariableOp", counter, before + 1)
        return before

    def loop(self, initial: Values, step: Callable[["Scope", Values], Values]) -> Values:
        """Repeats `step` while the first of the values is true, and returns their last state."""
        inner = Scope(self.origin)
        args = inner.args(initial)
        results = step(inner, args)
        # The sizes of a pipeline's elements can differ, so its loop is not compiled for any.
        node = Node("loop", ops.WHILE, dtypes=tuple(x.dtype for x in initial), varying=Variation.DATA)
        return self.enclose(node, initial, [(inner, args, results)])

    def choose(self, condition: Value, if_true: Callable[["Scope"], Values], otherwise: Values) -> Values:
        skipped, taken = Scope(self.origin), Scope(self.origin)
        node = Node("choice", ops.CASE, dtypes=tuple(x.dtype for x in otherwise))
        return self.enclose(node, [condition], [(skipped, [], otherwise), (taken, [], if_true(taken))])

    def enclose(self, node: Node, inputs: Values, bodies: Sequence[tuple["Scope", Values, Values]]) -> Values:
        """Adds a loop or a branch. Each body is a scope with its arguments and its results."""
        results = [[*map(inner.local, only_tensors(own))] for inner, _, own in bodies]
        outer = list({(x.body, x.ref): x for inner, _, _ in bodies for x in inner.captured}.values())
        passed_on = outer if node.op == ops.WHILE else []
        graphs = [
            inner.graph([*args, *map(inner.local, outer)], [*own, *map(inner.local, passed_on)])
            for (inner, args, _), own in zip(bodies, results)
        ]
        added = self.add(
            replace(
                node,
                inputs=tuple(self.local(x).ref for x in (*inputs, *outer)),
                dtypes=(*node.dtypes, *(x.dtype for x in passed_on)),
                bodies=tuple(graphs),
                shapes=(),
            )
        )
        self.effects.append(added.name)
        return [self.value(ref) for ref in added.outputs[: len(node.dtypes)]]
