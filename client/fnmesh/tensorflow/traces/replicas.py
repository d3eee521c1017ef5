"""Traces a step so that the coordinator can split its batch, and says how a scope wants its steps run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from fnmesh.tensorflow.traces import seeds
from fnmesh.tensorflow.traces.open_sizes import replacing
from fnmesh_graph import ops
from fnmesh_protos.errors import invalid

DEFAULT_STALENESS = 4


class Strategy(NamedTuple):
    """The way in which the steps of a scope use several workers."""

    replicas: int = 1
    max_staleness: int = 0

    @classmethod
    def of(cls, replicas: Any, asynchronous: bool, max_staleness: Any) -> "Strategy":
        """Checks the arguments of `Mesh.scope`."""
        if max_staleness is not None and not asynchronous:
            raise invalid("max_staleness is for asynchronous steps; pass asynchronous=True too")
        staleness = DEFAULT_STALENESS if max_staleness is None else max_staleness
        for name, value in (("replicas", replicas), ("max_staleness", staleness)):
            if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value < 1 << 31:
                raise invalid(f"{name} must be a positive integer, not {value!r}")
        if asynchronous and replicas > 1:
            raise invalid("a scope cannot both have replicas and be asynchronous; choose one")
        return cls(replicas, staleness if asynchronous else 0)

    def attrs(self, batch_axes: Sequence[int], has_fixed_batch: bool) -> dict[str, Any]:
        """Returns the attributes of a step's call."""
        if self.max_staleness:
            return {ops.MAX_STALENESS: self.max_staleness}
        if self.replicas == 1:
            return {}
        split = {ops.BATCH_AXES: list(batch_axes), ops.FIXED_BATCH: has_fixed_batch} if batch_axes else {}
        return {ops.REPLICAS: self.replicas, **split}


class Batch(NamedTuple):
    """The tensors of a call that hold its batch."""

    axes: tuple[int, ...] = ()  # for each tensor, or -1; empty if the batch is not split
    rows: int = 0  # the size that gets a plan of its own, which is that of the call that was traced

    @classmethod
    def among(cls, tensors: Sequence[Any], shapes: Sequence[Any], axis: int) -> "Batch":
        """Takes the dense tensors that have as many rows as the largest one.

        A wrong guess only costs time.
        """
        flat = [own for shape in shapes for own in _components(shape)]
        candidates = [tensor for tensor, shape in zip(tensors, flat) if len(shape) > axis]
        if not candidates:
            return cls()
        rows = max(candidates, key=lambda tensor: tensor.size).shape[axis]
        return cls(tuple(axis if shape[axis : axis + 1] == (rows,) else -1 for shape in flat), rows)

    def sizes(self, tensors: Sequence[Any]) -> set[int]:
        return {tensor.shape[axis] for tensor, axis in zip(tensors, self.axes) if axis >= 0}

    def opened(self, shapes: Sequence[Any]) -> list[Any]:
        """Returns the shapes with the batch's size left open."""
        axes, opened = iter(self.axes), []
        for shape in shapes:
            axis = max([next(axes) for _ in _components(shape)], default=-1)
            opened.append(shape if axis < 0 else (*shape[:axis], None, *shape[axis + 1 :]))
        return opened

    def traced_as(self, concrete: Any, shapes: Sequence[Any]) -> "Batch":
        """Gives no size a plan of its own if one worker would draw all batches from one seeded sequence."""
        return self._replace(rows=0) if self.opened(shapes) == shapes and seeds.has_seeds(concrete) else self


def _components(shape: Any) -> list[tuple[Any, ...]]:
    """The parts of a sparse or ragged tensor are never split, so they count as scalars."""
    return [shape] if isinstance(shape, tuple) else [()] * len(tf.nest.flatten(shape, expand_composites=True))


def normalizing_by_replica() -> AbstractContextManager[None]:
    """Has each batch norm that is not `synchronized` use the statistics of a replica's own rows."""

    def call(original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        is_local = (
            training and layer.trainable and not (layer.synchronized or getattr(layer, "renorm", False))
        )
        if is_local and layer.axis % len(inputs.shape):
            return _normalize(layer, inputs, mask)
        return original(layer, inputs, training, mask)

    return replacing(keras.layers.BatchNormalization, "call", call)


def _normalize(layer: Any, inputs: Any, mask: Any) -> Any:
    """Every row carries its replica's statistics, so the whole step is still a function of the batch."""
    x = keras.ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    channels = layer.axis % len(x.shape)
    others = [axis for axis in range(1, len(x.shape)) if axis != channels]

    def average(values: Any) -> Any:
        return _replica_mean(tf.reduce_mean(values, others, keepdims=True) if others else values)

    def masked_average(values: Any) -> Any:
        if mask is None:
            return average(values)
        kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(x))
        share = average(tf.cast(kept, x.dtype))
        return tf.math.divide_no_nan(average(tf.where(kept, values, tf.zeros((), x.dtype))), share)

    mean = masked_average(x)
    variance = masked_average(tf.math.squared_difference(x, mean))
    for moving, own in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        overall = tf.reduce_mean(own, [0, *others])
        moving.assign(keras.ops.cast(moving, x.dtype) * layer.momentum + overall * (1 - layer.momentum))

    def by_channel(weight: Any) -> Any:
        return tf.reshape(keras.ops.cast(weight, x.dtype), [-1] + [1] * (len(x.shape) - channels - 1))

    factor = tf.math.rsqrt(variance + layer.epsilon)
    factor = factor * by_channel(layer.gamma) if layer.scale else factor
    shift = by_channel(layer.beta) - mean * factor if layer.center else -mean * factor
    return keras.ops.cast(x * factor + shift, layer.compute_dtype)


def _replica_mean(x: Any) -> Any:
    """Gives each row the mean of its replica's rows. That is a projection, and so its own gradient."""
    shape = tf.shape(x)

    def project(rows: Any) -> tuple[Any, Any]:
        mean = tf.reduce_mean(rows, 0, keepdims=True)
        return tf.broadcast_to(mean, shape, name=ops.REPLICA_MEAN), tf.custom_gradient(project)

    return tf.custom_gradient(project)(x)
