"""A graph under construction, whose loops and branches may use the values around them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.gradients.body import INT64, Body, Value
from fnmesh_graph.graph import Node, Origin, Variation
from fnmesh_protos import dtypes, tensors

BOOL = np.dtype(bool)
Values: TypeAlias = Sequence[Value]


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

    def effect(self, op: str, *inputs: Any, **attrs: Any) -> None:
        self.emit_all(op, *inputs, **attrs)
        self.effects.append(self.nodes[-1].name)

    def require(self, condition: Value, message: str) -> None:
        text = self.constant(tensors.strings([message.encode()], ()), dtypes.STRING)
        self.effect("Assert", condition, [text])

    def integer(self, number: int) -> Value:
        return self.constant(number, INT64)

    def flag(self, truth: bool) -> Value:
        return self.constant(truth, BOOL)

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
        results = [[*map(inner.local, own)] for inner, _, own in bodies]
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
