"""Runs the steps of a Keras model on a mesh, several in one call where `steps_per_execution` allows."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fnmesh.tensorflow import paths
from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.traces import arguments
from fnmesh.tensorflow.traces.replicas import Strategy
from fnmesh.tensorflow.training.weighing import KerasTraces, weighed
from fnmesh.tensorflow.variables import to_array

# The most that the batches of one call hold together.
_STACK_BYTES = 64 << 20
# Building one of these only makes its slots. Others may also write them, or scale the loss until then.
_PLAIN_OPTIMIZERS = frozenset({
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion", "Muon", "Nadam",
    "RMSprop", "SGD",
})  # fmt: skip


class Call(NamedTuple):
    function: MeshFunction
    args: tuple[Any, ...]

    def run(self) -> Any:
        return self.finish(self.function(*self.args))

    def finish(self, results: Any) -> Any:
        # Nobody can call `pull` on this function, and a callback may read or write these.
        for copy in self.function.written_copies():
            copy.pull()
        return results


class Step:
    """One of a model's steps."""

    def __init__(self, mesh: Any, model: keras.Model, name: str, strategy: Strategy) -> None:
        """`name` is that of the model's method, such as `train_step`."""
        self.body, self.is_eager = getattr(model, name), bool(model.run_eagerly)
        self._wrap = functools.partial(MeshFunction, mesh, relaxes=True)
        # Steps that share a call would share its turn, and so could not overlap with those of other feeders.
        self.may_stack = not (strategy.max_staleness or self.is_eager)
        self._keras_traces = KerasTraces(model.steps_per_execution)
        self._single = self._wrap(weighed(self.body))
        self._has_executions = model.steps_per_execution > 1 and not self.is_eager
        # Whether it has seeded random ops and several steps per execution, or None until a trace shows that.
        self._is_seeded_in_executions = None if self._has_executions else False
        self._loop = self._wrap(_in_loop(weighed(self.body)), batch_axis=1)
        self._unrolled = self._wrap(_unrolled(self.body))
        # A layer that is still to be built may need the number of rows, which a trace for replicas lacks.
        for function in (self._single, self._loop):
            function.tracer.expects_replicas = strategy.replicas > 1 and model.built
        if getattr(self.body, "__func__", None) is getattr(keras.Model, name):
            self._single.tracer.is_settled = functools.partial(_are_slots_or_totals, model)
        self._stack_sizes: dict[Hashable, int] = {}  # the largest so far, for each kind of batch

    def expect(self, steps: int) -> None:
        """Says how many steps will follow, since a few do not repay a compilation. 0 stands for unknown."""
        self._single.planned_steps = self._loop.planned_steps = steps

    def calls(self, batches: Sequence[Any], declared: Any = None, source: Any = None) -> list[Call]:
        """Returns the calls that run the step on each batch. `source` is the iterator that gave them.

        Each trace has its own sequences of seeded random numbers. With `steps_per_execution`, Keras makes one
        trace for a whole dataset, so a step that draws such numbers gets one trace here too.
        """
        batches = list(map(with_nones, batches))
        specs = getattr(source, "element_spec", None) if self._has_executions else None
        if specs is not None and self._is_seeded_in_executions is None and batches:
            first, *_ = calls = self._grouped(batches, declared, specs)
            first.function.trace(first.args)
            self._is_seeded_in_executions = first.function.is_seeded
            if not self._is_seeded_in_executions:
                return calls
            self._single = self._wrap(weighed(self.body))
        if specs is not None and self._is_seeded_in_executions:
            return [self._alone(batch, specs) for batch in batches]
        return self._grouped(batches, declared, specs)

    def predictions(self, batches: Sequence[Any]) -> list[Any]:
        """Runs one execution of `predict`, and returns the outputs for each batch.

        Keras traces the step once for each batch of an execution, which gives its random ops other seeds.
        """
        batches = list(map(with_nones, batches))
        if self._is_seeded_in_executions is None:
            first = self._alone(batches[0], None)
            first.function.trace(first.args)
            self._is_seeded_in_executions = first.function.is_seeded
        if self._is_seeded_in_executions:
            return list(Call(self._unrolled, (batches,)).run())
        return [self._alone(batch, None).run() for batch in batches]

    def _grouped(self, batches: Sequence[Any], declared: Any, specs: Any) -> list[Call]:
        """Neighbouring batches of one shape go together.

        The few that stacks leave over do not repay a compilation, so they get their dataset's open `specs`.
        """
        if declared is not None or not self.may_stack or (len(batches) == 1 and not self._stack_sizes):
            return [self._alone(batch, declared) for batch in batches]
        calls = []
        for (kind, most), alike in itertools.groupby(batches, _outline):
            while group := list(itertools.islice(alike, most)):
                if len(group) > 1:
                    calls.append(self._stacked(kind, group))
                else:
                    calls.append(self._alone(group[0], specs if self._stack_sizes else None))
        return calls

    def _alone(self, batch: Any, declared: Any) -> Call:
        if self.is_eager:
            # Keras would run the step's Python code again.
            return Call(self._wrap(self.body, is_eager=True), (batch,))
        self._single.tracer.declared = declared
        return Call(self._single, (batch, *self._keras_traces.arguments_after(batch)))

    def _stacked(self, kind: Hashable, batches: Sequence[Any]) -> Call:
        # The last stack of an epoch is padded, so that it needs no trace of its own.
        size = self._stack_sizes[kind] = max(self._stack_sizes.get(kind, 0), len(batches))
        stacked = tf.nest.map_structure(functools.partial(_stack, size), *batches)
        rest = self._keras_traces.arguments_after(batches[0])
        return Call(self._loop, (stacked, np.int32(len(batches)), *rest))


def _are_slots_or_totals(model: keras.Model, made: Sequence[Any]) -> bool:
    """Returns whether new variables all belong to Keras's own optimizers and metrics.

    Its metrics and its plain optimizers do the same whether or not they are built.
    """
    owners = [
        owner
        for owner in (getattr(model, "optimizer", None), *paths.instances(model, keras.Metric))
        if keras_internals.is_built_in(owner)
        and (isinstance(owner, keras.Metric) or type(owner).__name__ in _PLAIN_OPTIMIZERS)
    ]
    known = {id(keras_internals.unwrap(x)) for owner in owners for x in keras_internals.own_variables(owner)}
    return known.issuperset(map(id, made))


def _in_loop(step: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that steps through the first `count` batches of a stack, for the last logs."""
    traced = tf.function(step)

    def steps(stacked: Any, count: Any, *rest: Any) -> Any:
        def batch(index: Any) -> Any:
            return tf.nest.map_structure(lambda own: None if own is None else own[index], stacked)

        logs = traced.get_concrete_function(batch(0), *rest).structured_outputs
        zeros = [tf.zeros([n or 0 for n in log.shape or ()], log.dtype) for log in _tensors(logs)]
        _, last = tf.while_loop(
            lambda index, _: index < count,
            lambda index, _: (index + 1, _tensors(traced(batch(index), *rest))),
            (0, zeros),
            (tf.TensorShape(()), [log.shape for log in _tensors(logs)]),
        )
        values = iter(last)
        return tf.nest.map_structure(
            lambda log: log if log is None else next(values), logs, expand_composites=True
        )

    return steps


def _unrolled(step: Callable[..., Any]) -> Callable[..., Any]:
    def steps(batches: Sequence[Any]) -> list[Any]:
        return [step(batch) for batch in batches]

    return steps


def _tensors(logs: Any) -> list[Any]:
    return [log for log in tf.nest.flatten(logs, expand_composites=True) if log is not None]


def _outline(batch: Any) -> tuple[Hashable, int]:
    """Returns what the batches of a stack must have in common, and how many such a stack may hold."""
    if not all(leaf is None or isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(batch)):
        return None, 1
    tensors: list[Any] = []
    shapes: list[Any] = []
    key = arguments.split(batch, tensors, shapes)
    return (key, *shapes), max(1, _STACK_BYTES // (1 + sum(tensor.nbytes for tensor in tensors)))


def batch_bytes(batch: Any) -> int:
    """Returns about how large a batch is. One that cannot be stacked counts as the largest."""
    return _STACK_BYTES // _outline(batch)[1]


def _stack(size: int, *leaves: Any) -> Any:
    if leaves[0] is None:
        return None
    arrays = list(map(to_array, leaves))
    return np.stack(arrays + arrays[:1] * (size - len(arrays)))


def with_nones(batch: Any) -> Any:
    """Keras passes an absent input through a dataset as an empty Optional."""
    if type(batch) is tuple and all(isinstance(item, tf.Tensor) for item in batch):
        return batch  # the usual batch is spared `tf.nest`, which takes as long as a small step
    return tf.nest.map_structure(
        lambda item: None if isinstance(item, tf.experimental.Optional) else item, batch
    )
