"""Makes a Keras model's `fit`, `evaluate` and `predict` run their steps on a mesh."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow import paths, taking_over
from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.remote_resources import RemoteResources
from fnmesh.tensorflow.stepping import Step
from fnmesh_protos.errors import unimplemented


class _LoopMaker:
    """Stands in for what makes one of a model's loops, and not for the loop, which `compile` throws away."""

    def __init__(self, on_mesh: RemoteResources, model: keras.Model, kind: str, always: bool) -> None:
        """Unless `always`, the model runs on the client for as long as none of its state is on a mesh."""
        self.on_mesh, self._model, self._kind, self._always = on_mesh, model, kind, always
        self._loop: Callable[[Any], Any] | None = None

    def __call__(self, force: bool = False) -> None:
        model, kind = self._model, self._kind
        if not force and self._loop is not None and getattr(model, f"{kind}_function") is self._loop:
            return
        own_maker = getattr(type(model), name := f"make_{kind}_function")
        if not (self._always or taking_over.has_state_on_mesh(model)):
            own_maker(model, force)
            return
        if own_maker is not getattr(keras.Model, name):
            raise unimplemented(
                f"{type(model).__name__} overrides {name}, whose loop would run on the client and not on "
                f"the mesh; move that code into {kind}_step or a callback"
            )
        run_steps_on(self.on_mesh, model)  # it may have gained models since it was tracked
        taking_over.take_over_variables(self.on_mesh, model)
        if kind == "train":
            optimizer = model.optimizer
            optimizer.finalize_variable_values = functools.partial(_finalize, self.on_mesh, optimizer)
        step = Step(self.on_mesh.mesh, getattr(model, f"{kind}_step"), bool(model.run_eagerly))
        self._loop = functools.partial(_predictions if kind == "predict" else self._last_logs, step)
        setattr(model, f"{kind}_function", self._loop)

    def _last_logs(self, step: Step, batches: Iterator[Any]) -> Any:
        declared, count = _open_specs(batches), self._model.steps_per_execution
        if count == 1:
            return step(next(batches), declared)
        logs = step.run_all(itertools.islice(batches, count), declared)
        if not logs:
            raise StopIteration  # which is how Keras learns that an epoch is over
        return logs[-1]


def run_steps_on(on_mesh: RemoteResources, item: Any, is_tracked: bool = False) -> None:
    """Has each model that an object is or leads to run on the mesh, once any of its state is there.

    A model that `is_tracked` itself also does so if it has yet to make its weights.
    """
    for model in paths.instances(item, keras.Model):
        is_root, maker = is_tracked and model is item, model.make_train_function
        if is_root or not (isinstance(maker, _LoopMaker) and maker.on_mesh is on_mesh):
            always = is_root and not (model.built and model.weights)
            for kind in ("train", "test", "predict"):
                setattr(model, f"make_{kind}_function", _LoopMaker(on_mesh, model, kind, always))


def _finalize(on_mesh: RemoteResources, optimizer: Any, variables: Sequence[Any]) -> None:
    """Ends a `fit`, where moving averages replace the weights.

    Those of a sharded one must stay on the mesh.
    """

    def finalize() -> None:
        type(optimizer).finalize_variable_values(optimizer, variables)

    remotes = [on_mesh.remote(keras_internals.unwrap(variable)) for variable in variables]
    averages = any(getattr(own, "use_ema", False) for own in paths.instances(optimizer, keras.Optimizer))
    if averages and any(remote is not None and remote.shards for remote in remotes):
        MeshFunction(on_mesh.mesh, finalize)()
    else:
        finalize()


def _open_specs(batches: Any) -> Any:
    """Returns the specs of a dataset whose batches differ in more than their number of rows, or else None.

    Otherwise the full batches get code that is compiled for their shape, which runs faster.
    """
    specs = getattr(batches, "element_spec", None)
    dense = [spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TensorSpec)]
    return specs if any(not spec.shape[1:].is_fully_defined() for spec in dense if spec.shape.rank) else None


def _predictions(step: Step, batches: Sequence[Any]) -> Any:
    outputs = [step(batch) for batch in batches]
    if len(outputs) == 1:
        return outputs[0]
    return tf.nest.map_structure(lambda *parts: keras.ops.concatenate(parts), *outputs)
