"""Moves a model's ordinary variables to a mesh, so that its steps need not send and fetch them."""

import gc
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import RemoteResources, is_built_on_mesh


def has_state_on_mesh(model: keras.Model) -> bool:
    return any(is_built_on_mesh(keras_internals.unwrap(variable)) for variable in _variables(model))


def take_over_variables(on_mesh: RemoteResources, model: keras.Model) -> None:
    """Gives each ordinary variable a successor on the mesh, which takes its place wherever it is used."""
    retired: list[Any] = []  # keeps their ids from being used again
    successors: dict[int, Any] = {}
    try:
        for variable in _variables(model):
            if not is_built_on_mesh(old := keras_internals.unwrap(variable)):
                retired.append(old)
                successors[id(old)] = _successor(on_mesh, old, variable.name)
                keras_internals.replace_value(variable, successors[id(old)])
    finally:
        if successors:
            _redirect_traces(successors)


def _variables(model: keras.Model) -> list[Any]:
    given = keras_internals.compiled_metrics(model)
    owners = [model, getattr(model, "optimizer", None), *model.metrics, *tf.nest.flatten(given)]
    return [variable for owner in owners for variable in getattr(owner, "variables", ())]


def _successor(on_mesh: RemoteResources, old: Any, name: str) -> Any:
    if (copy := on_mesh.copy_of(old)) is not None:
        # A function may have trained the copy, and then the client's value is out of date.
        copy.follow()
        copy.pull()
    with on_mesh.building():
        new = tf.Variable(old.read_value(), trainable=old.trainable, name=name)
    tensorflow_internals.inherit_identity(new, old)
    return new


def _redirect_traces(successors: Mapping[int, Any]) -> None:
    """Keeps earlier traces from computing with values that no longer change.

    Those on the mesh go on with the successors, and those on the client fail with an error that says why.
    A variable does not know its traces, so the whole process is searched.
    """
    everything, bases = gc.get_objects(), (MeshFunction, tensorflow_internals.ConcreteFunction)
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, bases)}
    for function in [item for item in everything if type(item) in kinds]:
        if isinstance(function, MeshFunction):
            function.recapture(successors)
        else:
            tensorflow_internals.recapture(function, successors)
