"""Leaves a size open once it has varied, so that a function is not traced and compiled for every shape.

A shape here is a tuple, in which None stands for an open size, or the spec of a sparse or ragged tensor.
"""

import contextlib
import dis
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import tensorflow as tf

from fnmesh.tensorflow.private_api import tensorflow_internals

_READERS = (
    "__getitem__",
    "__iter__",
    "__eq__",
    "__ne__",
    "as_list",
    "num_elements",
    "is_fully_defined",
    "is_compatible_with",
)
_FRAMEWORKS = re.compile(r"-packages/(keras|tf_keras|tensorflow)/|/fnmesh/tensorflow/")
_patching = threading.RLock()


def covers(traced: Sequence[Any], given: Sequence[Any]) -> bool:
    return traced == given or all(map(_covers, traced, given))


def _covers(traced: Any, given: Any) -> bool:
    if isinstance(traced, tuple):
        return all(size in (None, other) for size, other in zip(traced, given))
    return bool(given.is_subtype_of(traced))


def relaxed(traced: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """Returns the most specific shapes that cover both."""
    return [
        tuple(size if size == other else None for size, other in zip(old, new))
        if isinstance(old, tuple)
        else old.most_specific_common_supertype([new]) or new
        for old, new in zip(traced, given)
    ]


def as_declared(specs: Any, given: Sequence[Any]) -> list[Any]:
    """Returns the shapes of the first tensors with those sizes open that a structure of specs leaves open."""
    declared = [spec for spec in tf.nest.flatten(specs) if not isinstance(spec, tf.OptionalSpec | None)]
    shapes = list(given)
    for position, (spec, shape) in enumerate(zip(declared, given)):
        if isinstance(spec, tf.TensorSpec) and isinstance(shape, tuple) and spec.shape.rank == len(shape):
            (shapes[position],) = relaxed([tuple(spec.shape)], [shape])
    return shapes


class OpenSizeError(Exception):
    """The user's code has looked at a size that is open, and might do something else for a fixed one."""


@contextlib.contextmanager
def refusing_open_sizes(trusts_packages: bool) -> Iterator[None]:
    """Raises `OpenSizeError` at its end if, within it, the user's code saw an open size.

    A test such as `if x.shape[0] == 1` would silently be false in a trace that leaves the size open.
    TensorFlow and Keras are written for open sizes, and `trusts_packages` assumes so of every package.
    """
    places: list[str] = []
    thread = threading.get_ident()

    def is_users(file: str) -> bool:
        return not (_FRAMEWORKS.search(file) or (trusts_packages and "-packages/" in file))

    def watched(read: Callable[..., Any]) -> Callable[..., Any]:
        def method(shape: Any, *args: Any) -> Any:
            result, caller = read(shape, *args), _real_caller(sys._getframe(1))
            if threading.get_ident() == thread and is_users(caller.f_code.co_filename):
                if read.__name__ == "__getitem__":
                    seen = [result]
                else:
                    seen = [None] if shape.rank is None else originals["as_list"](shape)
                if None in seen[1:] or (any(size is None for size in seen) and not _drops_first(caller)):
                    places.append(f"{caller.f_code.co_filename}:{caller.f_lineno}")
            return result

        return method

    with _patching, tensorflow_internals.forgetting_traces_on_error():
        originals = {name: getattr(tf.TensorShape, name) for name in _READERS}
        patches: dict[str, Any] = {name: watched(read) for name, read in originals.items()}
        patches["dims"] = property(watched(tf.TensorShape.dims.fget))
        with mock.patch.multiple(tf.TensorShape, **patches):
            yield
        if places:
            raise OpenSizeError(f"{places[0]} reads a size in Python")


def _real_caller(frame: FrameType) -> FrameType:
    """Returns the frame that will get the sizes. AutoGraph and Keras's `int_shape` only hand them on."""
    while frame.f_back is not None and (
        "/python/autograph/" in frame.f_code.co_filename or frame.f_code.co_name == "int_shape"
    ):
        frame = frame.f_back
    return frame


def _drops_first(frame: FrameType) -> bool:
    """Returns whether a frame is unpacking a sequence, and never reads the variable of its first item.

    Layers often write `_, height, width, channels = x.shape`, which is right for any number of rows.
    """

    def names(instruction: dis.Instruction) -> tuple[Any, ...]:
        return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)

    code = list(dis.get_instructions(frame.f_code))
    current, *later = (own for own in code if own.offset >= frame.f_lasti)
    if not (current.opname.startswith("UNPACK_") and later[0].opname.startswith("STORE_FAST")):
        return False
    return not any("LOAD_FAST" in own.opname and names(later[0])[0] in names(own) for own in code)
