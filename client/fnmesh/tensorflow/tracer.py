"""Traces a function for a mesh. It decides which sizes stay open, and whether replicas share the batch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import RemoteResources, owner_of
from fnmesh.tensorflow.traces import arguments, open_sizes, relaxing, replicas, summaries
from fnmesh.tensorflow.traces.replicas import Batch, Strategy

_EAGER_NOTE = (
    "On a mesh, run_eagerly traces each step anew, so its tensors have no values that Python could read; "
    "use TensorFlow's ops in the step, or compute with NumPy in a callback"
)


class Traced(NamedTuple):
    concrete: Any
    outputs: Any  # the structure of the results, with symbolic tensors in it
    shapes: list[Any]  # of its data, as `relaxing` has them
    strategy: Strategy
    batch: Batch


class Tracer:
    def __init__(
        self,
        on_mesh: RemoteResources,
        function: Callable[..., Any],
        relaxes: bool,
        batch_axis: int,
        is_eager: bool,
    ) -> None:
        """The options are those of `MeshFunction`."""
        self._remote_resources, self._batch_axis, self.is_eager = on_mesh, batch_axis, is_eager
        self._name = getattr(function, "__name__", "")
        self.function: Any = (
            function
            if hasattr(function, "get_concrete_function") or hasattr(function, "captured_inputs")
            else tf.function(function)
        )
        self.signature = getattr(self.function, "input_signature", None)
        # The specs of the first arguments, whose open sizes are open from the first trace.
        self.declared: Any = self.signature
        # Given the variables that a trace has made, says whether a second trace would be the same.
        self.is_settled: Callable[[Sequence[Any]], bool] = lambda made: is_eager
        self.expects_replicas = False  # whether the function probably uses a scope that has them
        self._first_rows = 0  # of its first batch
        self._needs_sizes = False
        # TensorFlow would itself trace these with open sizes, so its results are those of such a trace.
        self._relaxes_freely = bool(
            relaxes or self.signature or tensorflow_internals.reduces_retracing(function)
        )

    def trace(
        self, structure: Any, tensors: list[Any], shapes: list[Any], earlier: Sequence[Any] | None
    ) -> Traced:
        """Leaves open the sizes that are declared open or differ from the `earlier` trace's, if it can.

        If the function turns out to use a scope that has replicas, it is traced again for them.
        """
        batch = Batch.among(tensors, shapes, self._batch_axis)
        wide = relaxing.as_declared(self.declared, shapes)
        if earlier is None:
            self._first_rows = batch.rows
        else:
            wide = relaxing.relaxed(earlier, wide)
        may_split = batch.axes and not self.is_eager
        may_guess = may_split and self.expects_replicas and not self._needs_sizes
        if may_guess and (guessed := self._try_for_replicas(structure, wide, batch)):
            return guessed
        traced, obstacle = None, None
        with tensorflow_internals.noting_traces() as forget:
            if wide != shapes and not self._needs_sizes:
                traced, obstacle = self._try_trace(structure, wide)
            if traced is None:
                traced, wide = self._trace(structure, shapes), shapes
        strategy = self._strategy_of(traced[0])
        if may_split and strategy.replicas > 1:
            forget()  # a `tf.function` would answer with what it has traced
            opened = wide if obstacle or self._needs_sizes else batch.opened(wide)
            traced, used = self._trace_for_replicas(structure, wide, opened)
            batch, wide = batch.traced_as(traced[0], wide), used
        else:
            batch = Batch()
        if obstacle:
            self._give_up_open_sizes(obstacle)
        return Traced(traced[0], traced[1], wide, strategy, batch)

    def _give_up_open_sizes(self, obstacle: Exception) -> None:
        # A function that TensorFlow would relax must still see an open size once that has varied.
        self._needs_sizes = not (self._relaxes_freely and isinstance(obstacle, relaxing.OpenSizeError))
        reason = str(obstacle).strip().rpartition("\n")[2].strip() or type(obstacle).__name__
        warnings.warn(
            f"{self._name or 'the function'} will be traced and compiled for each shape, "
            f"because it cannot be traced with a size left open ({reason}); "
            "use tf.shape(x) in place of x.shape",
            stacklevel=10,
        )

    def _strategy_of(self, concrete: Any) -> Strategy:
        captured = concrete.captured_inputs
        handles = (x for x in captured if x.dtype == tf.resource and not summaries.is_writer(x))
        return self._remote_resources.strategy_for(map(owner_of, handles))

    def _try_for_replicas(self, structure: Any, shapes: list[Any], batch: Batch) -> Traced | None:
        """Spares the trace that would only show that the function has replicas, unless that proves wrong."""
        opened = batch.opened(shapes)
        with tensorflow_internals.noting_traces() as forget, replicas.normalizing_by_replica():
            traced, _ = self._try_trace(structure, opened, opens_rows=opened != shapes)
        if traced is None or (strategy := self._strategy_of(traced[0])).replicas == 1:
            forget()
            return None
        return Traced(traced[0], traced[1], opened, strategy, batch.traced_as(traced[0], shapes))

    def _trace_for_replicas(
        self, structure: Any, shapes: list[Any], opened: list[Any]
    ) -> tuple[Any, list[Any]]:
        """Returns what `_trace` does, and the shapes that it used.

        With the batch's size open, as in `opened`, one trace serves all batches. Code that reads that size in
        Python gets the `shapes` that it would see on one worker.
        """
        with replicas.normalizing_by_replica():
            if opened != shapes and (traced := self._try_trace(structure, opened, opens_rows=True)[0]):
                return traced, opened
            with self._as_with_fixed_sizes():
                return self._trace(structure, shapes), shapes

    def _try_trace(
        self, structure: Any, shapes: list[Any], opens_rows: bool = False
    ) -> tuple[Any, Exception | None]:
        """Returns what `_trace` does for shapes with open sizes, or else None and the obstacle.

        `opens_rows` says that the batch's size is open only so that replicas can share it.
        """
        is_watched = opens_rows or not self._relaxes_freely
        try:
            with (
                self._as_with_fixed_sizes(),
                relaxing.refusing_open_sizes(trusts_packages=not opens_rows)
                if is_watched
                else contextlib.nullcontext(),
            ):
                traced = self._trace(structure, shapes)
        except Exception as error:  # whatever the user's code makes of a size that is None
            return None, error
        return traced, None

    @contextlib.contextmanager
    def _as_with_fixed_sizes(self) -> Iterator[None]:
        with open_sizes.for_any_length(), open_sizes.weighing_batches(self._has_fixed_rows):
            yield

    def _has_fixed_rows(self, rows: Any) -> Any:
        """Returns whether TensorFlow would run a batch of so many rows in a trace for just that many."""
        if self.signature:
            return None
        return tf.equal(rows, self._first_rows) if self._relaxes_freely else True

    def _trace(self, structure: Any, shapes: list[Any]) -> tuple[Any, Any]:
        """Returns the concrete function, and the structure of its results."""
        # TensorFlow would take a Keras variable for an array.
        leaves = [keras_internals.unwrap(leaf) for leaf in tf.nest.flatten(structure)]
        outputs: list[Any] = []

        def call(*symbols: Any) -> Any:
            remaining = iter(symbols)
            args, kwargs = tf.nest.pack_sequence_as(
                structure, [next(remaining) if arguments.is_data(leaf) else leaf for leaf in leaves]
            )
            try:
                outputs[:] = [self.function(*args, **kwargs)]
            except Exception as error:
                if self.is_eager:
                    error.add_note(_EAGER_NOTE)
                raise
            return [
                item for item in tf.nest.flatten(outputs[0], expand_composites=True) if tf.is_tensor(item)
            ]

        call.__name__ = self._name or "function"
        specs = list(map(arguments.spec, filter(arguments.is_data, leaves), shapes))
        with self._remote_resources.tracing() as made, tensorflow_internals.noting_traces() as forget:
            concrete = tf.function(call, autograph=False).get_concrete_function(*specs)
        if made and not self.is_settled(made):
            # TensorFlow discards a trace that makes variables, but it does not see these being made. Code
            # relies on that: an optimizer that is not built yet scales the loss by a constant.
            forget()
            with self._remote_resources.tracing():
                concrete = tf.function(call, autograph=False).get_concrete_function(*specs)
        return concrete, outputs[0]
