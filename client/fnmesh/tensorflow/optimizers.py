"""Optimizers whose cost follows the rows that a batch touches. Keras's own rewrite the whole table."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow.paths import slot_name
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.traces import naming
from fnmesh_graph.rewrites import fused_ops


class RowwiseAdagrad(keras.optimizers.Adagrad):  # type: ignore[misc]
    """An Adagrad that reads and writes only the rows of a sparse gradient.

    A matrix whose name is in `tables` has one accumulator for each row, which sums the mean of the row's
    squared gradient. Any other variable has one for each element. Dense gradients work as in Keras.
    """

    def __init__(
        self, learning_rate: Any = 0.001, *, tables: Sequence[str] = ("embeddings",), **options: Any
    ) -> None:
        super().__init__(learning_rate, **options)
        self._tables = (tables,) if isinstance(tables, str) else tuple(tables)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "tables": list(self._tables)}

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        shape = reference_variable.shape
        is_table = len(shape) == 2 and reference_variable.name.removesuffix(":0") in self._tables
        if name != "accumulator" or not is_table:
            return super().add_variable_from_reference(reference_variable, name, initializer)
        return self.add_variable(
            (shape[0], 1), initializer, reference_variable.dtype, name=slot_name(reference_variable, name)
        )

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        accumulator = keras_internals.adagrad_accumulator(self, variable).value
        rate, gradient = tf.cast(learning_rate, variable.dtype), tf.cast(gradient, variable.dtype)

        def squared(values: Any) -> Any:
            squares = tf.square(values)
            return (
                squares if accumulator.shape == variable.shape else tf.reduce_mean(squares, 1, keepdims=True)
            )

        if not isinstance(gradient, tf.IndexedSlices):
            total = accumulator + squared(gradient)
            accumulator.assign(total)
            variable.assign_sub(rate * gradient / tf.sqrt(total + self.epsilon))
            return

        def rule(before: Any, summed: Any, rate: Any, epsilon: Any) -> tuple[Any, ...]:
            total = before[1] + squared(summed)
            return before[0] - rate * summed / tf.sqrt(total + epsilon), total

        _update_rows(fused_ops.ROWWISE_ADAGRAD, rule, [variable, accumulator], gradient, rate, self.epsilon)


class LazyAdam(keras.optimizers.Adam):  # type: ignore[misc]
    """An Adam that reads and writes only the rows of a sparse gradient.

    The other rows keep their moments and do not move. Dense gradients work as in Keras.
    """

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        step = tf.cast(self.iterations + 1, variable.dtype)
        first, second = (1 - tf.cast(beta, variable.dtype) ** step for beta in (self.beta_1, self.beta_2))
        rate = tf.cast(learning_rate, variable.dtype) * tf.sqrt(second) / first
        _update_rows(
            None if self.amsgrad else fused_ops.LAZY_ADAM,
            _adam_rule,
            [variable, *(slot.value for slot in keras_internals.adam_slots(self, variable))],
            tf.cast(gradient, variable.dtype),
            *(rate, 1 - self.beta_1, 1 - self.beta_2, self.epsilon),
        )


def _adam_rule(
    before: Any, summed: Any, rate: Any, momentum_weight: Any, velocity_weight: Any, epsilon: Any
) -> tuple[Any, ...]:
    values, momentum, velocity, *largest = before
    momentum += (summed - momentum) * momentum_weight
    velocity += (tf.square(summed) - velocity) * velocity_weight
    slots = [momentum, velocity, *(tf.maximum(old, velocity) for old in largest)]
    return values - rate * momentum / (tf.sqrt(slots[-1]) + epsilon), *slots


def _update_rows(
    op: str | None,
    rule: Callable[..., Sequence[Any]],
    variables: Sequence[Any],
    gradient: Any,
    *settings: Any,
) -> None:
    """Steps the rows that a sparse gradient names. A mesh runs `op` in its place, if there is one.

    The rule makes new rows from those of each variable, their summed gradient and the settings.
    """
    dtype = gradient.values.dtype
    settings = tuple(tf.convert_to_tensor(setting, dtype) for setting in settings)
    if op is None or tf.executing_eagerly():  # a variable on a mesh then has no handle that an op could use
        before = [tf.gather(variable, gradient.indices) for variable in variables]
        for variable, rows in zip(variables, rule(before, _summed_rows(gradient), *settings)):
            variable.scatter_update(tf.IndexedSlices(rows, gradient.indices))
        return

    def update(handles: Sequence[Any], settings: Sequence[Any], values: Any, ids: Any) -> None:
        before = [tf.raw_ops.ResourceGather(resource=handle, indices=ids, dtype=dtype) for handle in handles]
        for handle, rows in zip(
            handles, rule(before, _summed_rows(tf.IndexedSlices(values, ids)), *settings)
        ):
            tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=ids, updates=rows)

    # A trace that two tables shared would keep the shape of the first.
    fused = tf.function(naming.implementing(op, update), autograph=False)
    fused([variable.handle for variable in variables], settings, gradient.values, gradient.indices)


def _summed_rows(gradient: Any) -> Any:
    """Returns, for each row of a sparse gradient, the sum of all the rows that have its index.

    So a row that a batch has twice gets one update, which each of its repeats carries. No shape then depends
    on the data, and the step is compiled.
    """
    groups = tf.unique(gradient.indices).idx
    return tf.gather(tf.math.unsorted_segment_sum(gradient.values, groups, tf.size(groups)), groups)
