"""Makes a Keras model's `fit`, `evaluate` and `predict` run their steps on a mesh."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.remote_resources import RemoteResources, is_built_on_mesh


class _Step:
    """Runs one of a model's steps on the mesh, so that its callbacks see what they would in Keras."""

    def __init__(self, on_mesh: RemoteResources, model: keras.Model, step: Callable[[Any], Any]) -> None:
        self._wrap = functools.partial(MeshFunction, on_mesh.mesh, step, relaxes=True)
        self._function = self._wrap()
        self._is_eager = bool(model.run_eagerly)

    def __call__(self, batch: Any, declared: Any = None) -> Any:
        if self._is_eager:
            self._function = self._wrap()  # Keras would run the step's Python code again
        self._function.declared = declared
        results = self._function(_with_nones(batch))
        # Nobody can call `pull` on this function, and a callback may read or write these.
        for copy in self._function.written_copies():
            copy.pull()
        return results


def run_steps_on(on_mesh: RemoteResources, model: keras.Model) -> None:
    """Replaces what makes the model's loops, and not the loops, since `compile` throws those away."""

    def maker(kind: str, run: Callable[[_Step, Any], Any]) -> Callable[[bool], None]:
        def make(force: bool = False) -> None:
            if force or getattr(model, f"{kind}_function") is None:
                _take_over_variables(on_mesh, model)
                step = _Step(on_mesh, model, getattr(model, f"{kind}_step"))
                setattr(model, f"{kind}_function", lambda batches: run(step, batches))

        return make

    def last_logs(step: _Step, batches: Iterator[Any]) -> Any:
        declared = _open_specs(batches)
        logs = [step(batch, declared) for batch in itertools.islice(batches, model.steps_per_execution)]
        if not logs:
            raise StopIteration  # which is how Keras learns that an epoch is over
        return logs[-1]

    model.make_train_function = maker("train", last_logs)
    model.make_test_function = maker("test", last_logs)
    model.make_predict_function = maker("predict", _predictions)


def _take_over_variables(on_mesh: RemoteResources, model: keras.Model) -> None:
    """Moves a model's other variables to the mesh, or Keras would go on using the client's stale ones."""
    given = keras_internals.compiled_metrics(model)
    owners = [model, getattr(model, "optimizer", None), *model.metrics, *tf.nest.flatten(given)]
    with on_mesh.building():
        for variable in [item for owner in owners for item in getattr(owner, "variables", ())]:
            if not is_built_on_mesh(own := keras_internals.unwrap(variable)):
                built = tf.Variable(own.read_value(), trainable=own.trainable, name=variable.name)
                keras_internals.replace_value(variable, built)


def _open_specs(batches: Any) -> Any:
    """Returns the specs of a dataset whose batches differ in more than their number of rows, or else None.

    Otherwise the full batches get code that is compiled for their shape, which runs faster.
    """
    specs = getattr(batches, "element_spec", None)
    dense = [spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TensorSpec)]
    return specs if any(not spec.shape[1:].is_fully_defined() for spec in dense if spec.shape.rank) else None


def _predictions(step: _Step, batches: Sequence[Any]) -> Any:
    outputs = [step(batch) for batch in batches]
    if len(outputs) == 1:
        return outputs[0]
    return tf.nest.map_structure(lambda *parts: keras.ops.concatenate(parts), *outputs)


def _with_nones(batch: Any) -> Any:
    """Keras passes an absent input through a dataset as an empty Optional."""
    return tf.nest.map_structure(
        lambda item: None if isinstance(item, tf.experimental.Optional) else item, batch
    )
