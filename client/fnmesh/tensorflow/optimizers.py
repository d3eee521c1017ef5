"""An optimizer whose cost follows the rows that a batch touches. Keras's own rewrite the whole table."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow.paths import slot_name
from fnmesh.tensorflow.private_api import keras_internals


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
        # A row that a batch has twice gets one update, from the sum, which each of its repeats carries.
        # So no shape depends on the data, and the step is compiled.
        ids, count = gradient.indices, tf.size(gradient.indices)
        groups = tf.unique(ids).idx
        summed = tf.gather(tf.math.unsorted_segment_sum(gradient.values, groups, count), groups)
        total = tf.gather(accumulator, ids) + squared(summed)
        accumulator.scatter_update(tf.IndexedSlices(total, ids))
        variable.scatter_sub(tf.IndexedSlices(rate * gradient.values / tf.sqrt(total + self.epsilon), ids))
