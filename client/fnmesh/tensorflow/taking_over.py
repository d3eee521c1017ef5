"""Moves a model's ordinary variables to a mesh, so that its steps need not send and fetch them."""

import gc
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import RemoteResources, is_built_on_mesh


def has_state_on_mesh(model: keras.Model) -> bool:
    return any(is_built_on_mesh(keras_internals.unwrap(variable)) for variable in _variables(model))


def take_over_variables(on_mesh: RemoteResources, model: keras.Model) -> None:
    """Makes each ordinary variable one of the mesh's, for all that hold it."""
    moved: set[int] = set()
    try:
        for variable in map(keras_internals.unwrap, _variables(model)):
            if not is_built_on_mesh(variable):
                on_mesh.take_over(variable)
                moved.add(id(variable))
    finally:
        if moved:
            _redirect_traces(moved)


def _variables(model: keras.Model) -> list[Any]:
    given = keras_internals.compiled_metrics(model)
    owners = [model, getattr(model, "optimizer", None), *model.metrics, *tf.nest.flatten(given)]
    return [variable for owner in owners for variable in getattr(owner, "variables", ())]


def _redirect_traces(moved: Collection[int]) -> None:
    """Keeps earlier traces from computing with values that no longer change.

    Those on the mesh go on with the mesh's values, and those on the client fail with an error that says why.
    A variable does not know its traces, so the whole process is searched.
    """
    everything, bases = gc.get_objects(), (MeshFunction, tensorflow_internals.ConcreteFunction)
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, bases)}
    for function in [item for item in everything if type(item) in kinds]:
        if isinstance(function, MeshFunction):
            function.recapture(moved)
        else:
            tensorflow_internals.recapture(function, moved)
