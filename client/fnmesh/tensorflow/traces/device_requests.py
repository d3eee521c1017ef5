"""Which worker the user's `tf.device` blocks ask for."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from fnmesh.tensorflow.private_api import tensorflow_internals
from fnmesh_graph import definitions, devices
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary

_noted: ContextVar[str | None] = ContextVar("noted_device", default=None)  # None unless `noting`


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Opens a block in which a `tf.device` that names a worker is only noted, and eager ops stay on the
    client.

    TensorFlow fails even `tf.constant` under a device that it does not know, and Keras needs such ops
    to build a model.
    """
    tensorflow_internals.intercept_device_blocks(_device)
    with _note(current()):
        yield


def is_noting() -> bool:
    return _noted.get() is not None


def current() -> str:
    return _noted.get() or ""


def first_use(library: FunctionDefLibrary, function: str, arg: str, outer: str = "") -> str:
    """Returns the first worker that is named for a node that uses a resource, in a function or in its
    callees.
    """
    definition = next(item for item in library.function if item.signature.name == function)
    for node in definition.node_def:
        if arg not in node.input:
            continue
        device = devices.merge(outer, node.device)
        callees = [item for item in library.function if item.signature.name in definitions.callees(node)]
        for callee in callees:
            # A branch takes all of its node's inputs but the first.
            data = [text for text in node.input if not text.startswith("^")]
            inner = callee.signature.input_arg[data.index(arg) - len(data)].name
            if found := first_use(library, callee.signature.name, inner, device):
                return found
        if not callees and devices.parse(device).task is not None:
            return device
    return ""


def _device(name: Any) -> Any:
    if is_noting():
        text = name.to_string() if hasattr(name, "to_string") else name
        if isinstance(text, str) and text.startswith("/"):
            spec = devices.parse(text)
            if spec.job is not None or spec.task is not None:
                return _note(devices.merge(current(), text))
    return None


@contextlib.contextmanager
def _note(device: str) -> Iterator[None]:
    token = _noted.set(device)
    try:
        yield
    finally:
        _noted.reset(token)
