"""Adapts the eager code in Keras that computes with whole weights, which a sharded variable would refuse."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras

from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.variables import MeshVariable, may_fetch_shards


@functools.cache
def install() -> None:
    """Wraps the methods for good. They do as before for a model that has no sharded variable."""
    for name in keras_internals.EMA_SWAPS:
        _wrap(keras.callbacks.SwapEMAWeights, name, _swap)
    # These write whole weights to a file on the client. An embedding first adds its LoRA to its table.
    _wrap(keras.callbacks.TensorBoard, keras_internals.LOG_WEIGHTS, _fetching)
    _wrap(keras.layers.Embedding, "save_own_variables", _fetching)


def update(variables: Iterable[Any], write: Callable[[], None]) -> None:
    """Runs code that writes some variables: on the mesh if any of them is sharded, and else eagerly."""
    for variable in map(keras_internals.unwrap, variables):
        if isinstance(variable, MeshVariable) and variable.remote is not None and variable.remote.shards:
            MeshFunction(variable.mesh, write)()
            return
    write()


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **options: Any) -> Any:
        return around(original, *args, **options)

    setattr(owner, name, method)


def _swap(original: Any, callback: Any) -> None:
    def swap() -> None:
        original(callback)

    update(callback.model.weights, swap)


def _fetching(original: Any, *args: Any, **options: Any) -> Any:
    token = may_fetch_shards.set(True)
    try:
        return original(*args, **options)
    finally:
        may_fetch_shards.reset(token)
