"""Makes a Keras model's `fit`, `evaluate` and `predict` run their steps on a mesh."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fnmesh.tensorflow import paths, sharded_keras, taking_over
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.remote_resources import RemoteResources
from fnmesh.tensorflow.training import resetting
from fnmesh.tensorflow.training.feeding import (
    Feeder,
    OneAtATime,
    Prefetching,
    Sharing,
    planned_steps,
    watches_batches,
)
from fnmesh.tensorflow.training.sharing import SharedDataset
from fnmesh.tensorflow.training.stepping import Step
from fnmesh_protos.errors import invalid, unimplemented


class _LoopMaker:
    """Stands in for what makes one of a model's loops, and not for the loop, which `compile` throws away."""

    def __init__(self, on_mesh: RemoteResources, model: keras.Model, kind: str, always: bool) -> None:
        """Unless `always`, the model runs on the client for as long as none of its state is on a mesh."""
        self.on_mesh, self._model, self._kind, self._always = on_mesh, model, kind, always
        self._loop: Callable[[Any], Any] | None = None
        self._fitting: Feeder | None = None  # that of the `fit` in progress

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
            optimizer.finalize_variable_values = functools.partial(_finalize, optimizer)
        strategy = self.on_mesh.strategy_for(map(keras_internals.unwrap, model.weights))
        step = Step(self.on_mesh.mesh, model, f"{kind}_step", strategy)
        step.expect(1)  # XLA is no faster at inference, however long. Training says its own number.
        self._loop = functools.partial(_predictions if kind == "predict" else self._next_logs, step)
        setattr(model, f"{kind}_function", self._loop)

    def _next_logs(self, step: Step, batches: Iterator[Any]) -> Any:
        # `train_on_batch` gives a generator, and a callback may call it in the middle of a `fit`.
        feeder = None if inspect.isgenerator(batches) else self._fitting
        if self._kind == "train":
            step.expect(0 if feeder is None else planned_steps(self._model))
        return (feeder or OneAtATime(self._model)).next_logs(step, batches)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `fit`, to choose a feeder by its arguments."""
        model, own_fit = self._model, type(self._model).fit
        given = inspect.signature(own_fit).bind(model, *args, **kwargs)
        feeder: Feeder = OneAtATime(model)
        if isinstance(shared := given.arguments.get("x"), SharedDataset):
            _check_sharing(shared, kwargs | given.arguments)
            given.arguments["x"], feeder = shared.dataset, Sharing(model, shared)
        elif own_fit is keras.Model.fit and not watches_batches(given.arguments.get("callbacks")):
            feeder = Prefetching(model, given.arguments.get("x"))
        outer, self._fitting = self._fitting, feeder
        try:
            return own_fit(*given.args, **given.kwargs)
        finally:
            self._fitting = outer
            feeder.close()

    def reset_metrics(self) -> None:
        resetting.reset_metrics(self.on_mesh.mesh, self._model)


def _check_sharing(shared: SharedDataset, options: Mapping[str, Any]) -> None:
    """Refuses the arguments of `fit` that would put its epochs out of step with the mesh's."""
    if options.get("steps_per_epoch"):
        raise invalid("a shared dataset takes no steps_per_epoch; share dataset.take(steps)")
    if options.get("initial_epoch", 0) > shared.epochs:
        raise invalid(
            "a feeder cannot begin a shared dataset at an initial_epoch; begin at 0, "
            "and it will pass over the batches that are finished"
        )
    callbacks = options.get("callbacks")
    for callback in tf.nest.flatten(getattr(callbacks, "callbacks", callbacks)):
        is_backup = isinstance(callback, keras.callbacks.BackupAndRestore)
        if is_backup and tf.io.gfile.glob(f"{callback.backup_dir}/*.weights.h5"):
            raise invalid(
                f"a feeder cannot begin a shared dataset from the backup in {str(callback.backup_dir)!r}; "
                "leave out BackupAndRestore, since the mesh keeps the weights and the finished batches"
            )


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
            model.fit = model.make_train_function.fit
            model.reset_metrics = model.make_train_function.reset_metrics


def _finalize(optimizer: Any, variables: Sequence[Any]) -> None:
    """Ends a `fit`, where moving averages replace the weights.

    Those of a sharded one must stay on the mesh.
    """

    def finalize() -> None:
        type(optimizer).finalize_variable_values(optimizer, variables)

    averages = any(getattr(own, "use_ema", False) for own in paths.instances(optimizer, keras.Optimizer))
    sharded_keras.update(variables if averages else (), finalize)


def _predictions(step: Step, batches: Sequence[Any]) -> Any:
    outputs = step.predictions(batches)
    if len(outputs) == 1:
        return outputs[0]
    return tf.nest.map_structure(_joined, *outputs)


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(parts, 0)
