"""Stands in for the parts of Keras that silently do something else when a size is open.

Keras traces a step with the first batch's sizes. fnmesh leaves open from the start the rows of a batch that
replicas share, and the sizes that it has seen vary.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from fnmesh.tensorflow.private_api import keras_internals

_patching = threading.RLock()


@contextlib.contextmanager
def replacing(owner: type, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method for this thread. `replacement` takes the original, and then its arguments."""
    thread = threading.get_ident()
    with _patching:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **options: Any) -> Any:
            if threading.get_ident() == thread:
                return replacement(original, *args, **options)
            return original(*args, **options)

        with mock.patch.object(owner, name, tf.autograph.experimental.do_not_convert(method)):
            yield


def for_any_length() -> contextlib.AbstractContextManager[None]:
    """Opens a block in which `TimeDistributed` is right for an open length."""
    return replacing(keras.layers.TimeDistributed, "call", _for_each_step)


def _for_each_step(original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """With an open length, Keras's own would take as many steps as the batch has rows."""
    if inputs.shape[1] is not None:
        return original(layer, inputs, training, mask)

    def swapped(x: Any) -> Any:
        return tf.transpose(x, [1, 0, *range(2, len(x.shape))])

    def step(taken: list[Any]) -> Any:
        x, *masks = taken
        return layer.layer.call(x, **keras_internals.call_arguments(layer.layer, training, *masks or [None]))

    sequences = [swapped(x) for x in (inputs, mask) if x is not None]
    traced = tf.function(step, autograph=False)
    dtype = traced.get_concrete_function(
        [tf.TensorSpec(x.shape[1:], x.dtype) for x in sequences]
    ).output_dtypes
    return swapped(tf.map_fn(traced, sequences, parallel_iterations=1, fn_output_signature=dtype))


def weighing_batches(has_fixed_rows: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Opens a block in which a batch has the weight that Keras would give it in the mean loss of each output.

    That is its number of rows if Keras's trace would have that size fixed, and 1 otherwise. Given the number,
    `has_fixed_rows` says which, or returns None to leave the weight alone.
    """

    def call(original: Any, loss: Any, y_true: Any, y_pred: Any, *rest: Any) -> Any:
        def update(own_update: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
            if any(metric is own for own in loss.metrics):
                rows = tf.shape(keras.tree.flatten(y_pred)[0])[0]
                if (is_fixed := has_fixed_rows(rows)) is not None:
                    sample_weight = tf.where(is_fixed, rows, 1)
            return own_update(metric, values, sample_weight)

        with replacing(keras.metrics.Mean, "update_state", update):
            return original(loss, y_true, y_pred, *rest)

    return replacing(keras_internals.CompileLoss, "call", call)
