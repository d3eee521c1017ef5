"""Weighs each batch as Keras would in the logged loss of each of a model's outputs.

Keras weighs a batch by its rows only if the trace that runs it has that size fixed. A mesh has other traces
than Keras, so this follows those that Keras would have made, and tells the step with an argument.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.tensorflow.traces import arguments, open_sizes, relaxing


class KerasTraces:
    """The shapes that Keras would have traced one of a model's steps for."""

    def __init__(self, steps_per_execution: int) -> None:
        self._steps_per_execution = steps_per_execution
        self._shapes: dict[Hashable, list[list[Any]]] = {}  # for each kind of batch, narrowest first

    def arguments_after(self, batch: Any) -> tuple[Any, ...]:
        """Notes the next batch, and returns what a `weighed` step takes after it."""
        has_several_outputs = isinstance(batch, tuple) and len(batch) > 1 and tf.nest.is_nested(batch[1])
        if not has_several_outputs:
            return ()
        # A loop of several steps is traced once for its whole dataset, so its batches all weigh the same.
        return (np.bool_(self._steps_per_execution == 1 and self._has_fixed_rows(batch)),)

    def _has_fixed_rows(self, batch: Any) -> bool:
        shapes: list[Any] = []
        traces = self._shapes.setdefault(arguments.split(batch, [], shapes), [])
        traced = next((traced for traced in traces if relaxing.covers(traced, shapes)), None)
        if traced is None:
            traces.append(traced := relaxing.relaxed(traces[-1], shapes) if traces else shapes)
        first = traced[0] if isinstance(traced[0], tuple) else tuple(traced[0].shape)
        return None not in first[:1]


def weighed(body: Callable[[Any], Any]) -> Callable[..., Any]:
    """Returns a step that also takes the arguments that `KerasTraces` gives."""
    weighing = tf.autograph.experimental.do_not_convert(_weighing)  # converting it would only take time

    def step(batch: Any, has_fixed_rows: Any = None) -> Any:
        with weighing(has_fixed_rows):
            return body(batch)

    step.__name__ = getattr(body, "__name__", "step")
    return step


def _weighing(has_fixed_rows: Any) -> contextlib.AbstractContextManager[None]:
    if has_fixed_rows is None:
        return contextlib.nullcontext()
    # A `tf.function` inside the step must not capture the argument, since its trace outlives the step's.
    return open_sizes.weighing_batches(
        lambda _: has_fixed_rows if tf.compat.v1.get_default_graph() is has_fixed_rows.graph else None
    )
