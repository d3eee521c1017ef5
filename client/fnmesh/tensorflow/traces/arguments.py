"""Tells a call's data from the arguments that are part of its trace, as TensorFlow does."""

from collections.abc import Hashable
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from fnmesh.tensorflow.private_api import tensorflow_internals

_NUMPY = (np.ndarray, np.generic)


def split(value: Any, tensors: list[Any], shapes: list[Any]) -> Hashable:
    """Appends the data to `tensors`, in the order of `tf.nest.flatten`. Returns all else, as a key.

    `shapes` gets the shape of each dense tensor, and the spec of each sparse or ragged one.
    """
    # It runs for every call, and `tf.nest` would take several passes.
    if isinstance(value, _NUMPY):
        tensors.append(value)
        shapes.append(value.shape)
        return value.ndim, "string" if value.dtype.kind in "OSUT" else value.dtype
    if type(value) in (tuple, list):
        return type(value), *[split(item, tensors, shapes) for item in value]
    if type(value) is dict:
        return dict, *[(key, split(value[key], tensors, shapes)) for key in sorted(value)]
    if isinstance(value, tf.Tensor):
        return split(np.asarray(value.numpy(), object if value.dtype == tf.string else None), tensors, shapes)
    if isinstance(value, bool | int | float | str | bytes | None):
        return type(value).__name__, repr(value)  # NaN is not equal to itself
    if tf.nest.is_nested(value):
        outline = repr(tf.nest.map_structure(lambda _: 0, value))
        return outline, split(tf.nest.flatten(value), tensors, shapes)
    if is_data(value):
        tensors.extend(tf.nest.flatten(value, expand_composites=True))
        shapes.append(tf.type_spec_from_value(value))
        return cast(Hashable, type(value))
    return _Identity(value)


def is_data(leaf: Any) -> bool:
    return isinstance(leaf, _NUMPY) or (
        tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable | keras.Variable)
    )


def spec(leaf: Any, shape: Any) -> Any:
    """Returns the spec to trace a leaf with, given what `split` made of its shape."""
    if isinstance(shape, tf.TypeSpec):
        return shape
    is_text = isinstance(leaf, _NUMPY) and leaf.dtype.kind in "OSUT"
    return tf.TensorSpec(shape, tf.string if is_text else leaf.dtype)


def conform(args: tuple[Any, ...], signature: Any) -> tuple[Any, ...]:
    """Converts arguments to the tensors of an input signature.

    Under an input signature, Python numbers and lists are data too.
    """

    def convert(wanted: Any, given: Any) -> Any:
        is_plain = isinstance(wanted, tf.TensorSpec) and not is_data(given)
        return tf.convert_to_tensor(given, wanted.dtype) if is_plain else given

    declared = [
        tensorflow_internals.map_structure_up_to(wanted, convert, wanted, given, check_types=False)
        for wanted, given in zip(signature, args)
    ]
    return (*declared, *args[len(declared) :])


class _Identity:
    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value
