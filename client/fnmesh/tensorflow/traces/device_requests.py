"""Which worker the user's `tf.device` blocks ask for."""

import contextlib
import functools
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


def first_uses(library: FunctionDefLibrary) -> dict[str, str]:
    """Returns, for the arguments of the last function, the first worker that is named for a node that uses
    one, there or in a callee.
    """
    by_name = {item.signature.name: item for item in library.function}

    @functools.cache
    def within(function: str, outer: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for node in by_name[function].node_def:
            device = devices.merge(outer, node.device) if node.device else outer
            data = [text for text in node.input if not text.startswith("^")]
            callees = [name for name in definitions.callees(node) if name in by_name]
            for callee in callees:
                inner = within(callee, device)
                # A branch takes all of its node's inputs but the first.
                args = by_name[callee].signature.input_arg
                for text, arg in reversed([*zip(reversed(data), reversed(args))]):
                    if arg.name in inner:
                        found.setdefault(text, inner[arg.name])
            if device and not callees and devices.parse(device).task is not None:
                found |= {text: device for text in data if text not in found}
        return found

    return within(library.function[-1].signature.name, "")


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
