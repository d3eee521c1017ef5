"""Makes a Keras model's `fit`, `evaluate` and `predict` run their steps on a mesh."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from fnmesh.tensorflow.functions import MeshFunction

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


def run_steps_on(mesh: "Mesh", model: keras.Model) -> None:
    """Replaces what makes the model's loops, and not the loops, since `compile` throws those away."""

    def maker(kind: str, run: Callable[[MeshFunction, Any], Any]) -> Callable[[bool], None]:
        def make(force: bool = False) -> None:
            if force or getattr(model, f"{kind}_function") is None:
                step = MeshFunction(mesh, getattr(model, f"{kind}_step"))
                setattr(model, f"{kind}_function", lambda batches: run(step, batches))

        return make

    def last_logs(step: MeshFunction, batches: Iterator[Any]) -> Any:
        logs = [step(_with_nones(batch)) for batch in itertools.islice(batches, model.steps_per_execution)]
        if not logs:
            raise StopIteration  # which is how Keras learns that an epoch is over
        return logs[-1]

    model.make_train_function = maker("train", last_logs)
    model.make_test_function = maker("test", last_logs)
    model.make_predict_function = maker("predict", _predictions)


def _predictions(step: MeshFunction, batches: Sequence[Any]) -> Any:
    outputs = [step(_with_nones(batch)) for batch in batches]
    if len(outputs) == 1:
        return outputs[0]
    return tf.nest.map_structure(lambda *parts: keras.ops.concatenate(parts), *outputs)


def _with_nones(batch: Any) -> Any:
    """Keras passes an absent input through a dataset as an empty Optional."""
    return tf.nest.map_structure(
        lambda item: None if isinstance(item, tf.experimental.Optional) else item, batch
    )
