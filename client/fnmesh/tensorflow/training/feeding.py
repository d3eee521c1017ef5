"""Feeds one `fit` or `evaluate`: it takes batches from Keras's iterator, and gives Keras each step's logs."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
import keras
import numpy as np
import tensorflow as tf

from fnmesh.tensorflow.training import preview
from fnmesh.tensorflow.training.sharing import SharedDataset
from fnmesh.tensorflow.training.stepping import Call, Step, batch_bytes, with_nones
from fnmesh_protos.errors import Error

# How many executions are sent before the one that Keras waits for has ended.
_AHEAD = 2
# A call costs more than a step of a model this small, on batches this small, so several such steps share
# one. That takes a second trace and compilation, which only so many steps repay.
_SMALL_PARAMETERS, _SMALL_BATCH_BYTES, _MANY_STEPS = 100_000, 64 << 10, 2000
_GROUP_STEPS = 16
# The codes with which a step itself fails. Its call has then had no effect.
_STEP_FAILURES = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNIMPLEMENTED,
)
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class Feeder(Protocol):
    def next_logs(self, step: Step, batches: Iterator[Any]) -> Any:
        """Runs one execution.

        It raises StopIteration when an epoch is over, which is how Keras learns that.
        """

    def close(self) -> None: ...


class OneAtATime:
    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def next_logs(self, step: Step, batches: Iterator[Any]) -> Any:
        taken, obstacle = _next_batches(batches, self._model.steps_per_execution)
        logs = [call.run() for call in step.calls(taken, source=batches)]
        if obstacle is not None:
            raise obstacle
        return logs[-1]

    def close(self) -> None:
        pass


@dataclass
class _Sent:
    call: Call
    is_last: bool  # of its execution
    future: Any = None
    to_results: Any = None
    group: Sequence[Any] = ()  # if it holds several executions, the batch of each


class Prefetching:
    """Sends the next steps of an epoch while one runs. Each starts only when the one before has succeeded."""

    def __init__(self, model: keras.Model, data: Any) -> None:
        self._model = model
        self._has_arrays = all(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(data))
        self._sent: deque[_Sent] = deque()
        self._batches: Iterator[Any] | None = None  # as Keras gave them
        self._rest: Iterator[Any] = iter(())  # those of them that are still to be sent
        self._varying_specs: Any = None
        self._ahead = self._given = 0  # the executions that are sent, and those of this epoch that have ended
        self._per_epoch = math.inf
        # Once Keras knows the length of the data, it takes no more from an iterator, even if that has more.
        length = data.num_batches if isinstance(data, keras.utils.PyDataset) else None
        self._per_iterator = math.ceil(length / model.steps_per_execution) if length else math.inf
        self._given_before = 0  # the executions that earlier epochs took from this iterator
        self._obstacle: Exception | None = None  # what fetching or tracing the next execution raised
        self._may_group: bool | None = None  # until the first step, which goes alone, has shown it
        self._owed: list[Any] = []  # the logs for the rest of a group that has ended

    def next_logs(self, step: Step, batches: Iterator[Any]) -> Any:
        if steps := self._model.history.params["steps"]:
            self._per_epoch = math.ceil(steps / self._model.steps_per_execution)
        if self._batches is None and preview.may_vary(batches):
            self._rest, self._varying_specs = preview.look_ahead(batches, steps or math.inf)
        elif batches is not self._batches:
            self._rest = batches
        if batches is not self._batches or self._given >= self._per_epoch:
            self._cancel()
            self._given_before = self._given_before + self._given if batches is self._batches else 0
            self._given = 0
            self._replace_iterator(batches)
        if self._owed:
            self._ahead, self._given = self._ahead - 1, self._given + 1
            return self._owed.pop()
        while self._obstacle is None and self._has_room(step):
            self._fetch(step, self._rest)
        while self._sent:
            sent, logs = self._finish_oldest(step)
            if sent.is_last:
                self._owed = [logs] * (len(sent.group) - 1)
                self._ahead, self._given = self._ahead - 1, self._given + 1
                return logs
        assert self._obstacle is not None
        if self._per_iterator == math.inf:
            self._per_iterator = self._given_before + self._given + 1
        raise self._obstacle

    def close(self) -> None:
        self._cancel()
        self._rest = iter(())
        self._replace_iterator(None)

    def _replace_iterator(self, batches: Iterator[Any] | None) -> None:
        """Freeing an iterator waits for tf.data's autotuner, which may sleep for as long as the epoch took.

        Another thread can do that for arrays. A dataset's iterator may hold what the next needs, such as the
        lock of a cache.
        """
        spent, self._batches = [self._batches], batches
        if self._has_arrays and spent[0] is not None and spent[0] is not batches:
            threading.Thread(target=spent.clear, name="fnmesh-free-iterator").start()

    def _cancel(self) -> None:
        """Cancels the steps that Keras has not asked for. Any that has already committed did so whole."""
        while self._sent:
            self._sent.pop().future.cancel()
        self._ahead, self._obstacle, self._owed = 0, None, []

    def _has_room(self, step: Step) -> bool:
        if not self._sent:
            return True
        # The client's own variables travel before and after each step.
        may_run_ahead = not (
            step.is_eager or self._model.stop_training or self._sent[-1].call.function.writes_copies
        )
        most = _AHEAD * (_GROUP_STEPS if self._may_group else 1)
        return may_run_ahead and self._ahead <= most and self._unsent() > 0

    def _unsent(self) -> float:
        """Returns how many more executions Keras will ask for in this epoch, if the data lasts."""
        return min(self._per_epoch, self._per_iterator - self._given_before) - self._given - self._ahead

    def _fetch(self, step: Step, batches: Iterator[Any]) -> None:
        if self._may_group:
            self._fetch_group(step, batches)
            return
        taken, self._obstacle = _next_batches(batches, self._model.steps_per_execution)
        try:
            for call in step.calls(taken, self._varying_specs, self._batches):
                self._sent.append(self._send(_Sent(call, False), self._sent[-1] if self._sent else None))
        except Exception as exception:
            self._obstacle = exception
        # An execution that was cut short has no last call, so Keras gets its error in place of its logs.
        if self._obstacle is None:
            self._sent[-1].is_last = True
            self._ahead += 1
            if self._may_group is None:
                self._may_group = self._is_small(step, self._sent[-1].call)

    def _is_small(self, step: Step, call: Call) -> bool:
        model = self._model
        return (
            model.steps_per_execution == 1
            and planned_steps(model) >= _MANY_STEPS
            and step.may_stack
            and not preview.may_vary(self._batches)
            and not (call.function.writes_copies or call.function.is_seeded)
            and sum(math.prod(weight.shape) for weight in model.weights) <= _SMALL_PARAMETERS
            and batch_bytes(call.args[0]) <= _SMALL_BATCH_BYTES
        )

    def _fetch_group(self, step: Step, batches: Iterator[Any]) -> None:
        group, self._obstacle = _next_batches(batches, int(max(1, min(_GROUP_STEPS, self._unsent()))))
        try:
            if len(group) > 1 and len(calls := step.calls(group)) == 1:
                self._append(_Sent(calls[0], True, group=group))
                return
        except Exception:  # the step cannot be traced in a loop
            self._may_group = False
        try:
            for alone in _ungrouped(step, group):
                self._append(alone)
        except Exception as exception:
            self._obstacle = exception

    def _append(self, sent: _Sent) -> None:
        self._sent.append(self._send(sent, self._sent[-1] if self._sent else None))
        self._ahead += len(sent.group) or 1

    def _send(self, sent: _Sent, previous: _Sent | None) -> _Sent:
        sent.future, sent.to_results = sent.call.function.start(sent.call.args, previous and previous.future)
        return sent

    def _finish_oldest(self, step: Step, is_resent: bool = False) -> tuple[_Sent, Any]:
        try:
            arrays = self._sent[0].future.wait()
        except Error as error:
            # An ABORTED call overtook the one before it, or came after that one's outcome was dropped.
            if self._sent[0].group and error.code in _STEP_FAILURES:
                # The steps before the one that fails must take effect, as they would in Keras.
                self._sent.extendleft(reversed([*_ungrouped(step, self._sent.popleft().group)]))
                self._may_group = False
            elif error.code is not grpc.StatusCode.ABORTED or is_resent:
                raise
            for previous, sent in itertools.pairwise([None, *self._sent]):
                assert sent is not None
                self._send(sent, previous)
            return self._finish_oldest(step, is_resent=True)
        sent = self._sent.popleft()
        return sent, sent.call.finish(sent.to_results(arrays))


class Sharing:
    """Gives Keras a step for every batch of a shared dataset, and runs only this feeder's."""

    def __init__(self, model: keras.Model, shared: SharedDataset) -> None:
        self._model, self._shared = model, shared
        self._batches: Iterator[Any] | None = None
        self._epoch: Iterator[list[Any]] = iter(())
        self._logs: Any = {}

    def next_logs(self, step: Step, batches: Iterator[Any]) -> Any:
        if batches is not self._batches:
            self._batches = batches
            self._epoch = self._shared.epoch(map(with_nones, batches), step.body, relaxes=True)
        reached = list(itertools.islice(self._epoch, self._model.steps_per_execution))
        if not reached:
            raise StopIteration
        self._logs = [self._logs, *itertools.chain.from_iterable(reached)][-1]
        return self._logs

    def close(self) -> None:
        pass


def planned_steps(model: keras.Model) -> int:
    """Returns the steps in all epochs of the `fit` in progress, or 0 if Keras does not know them."""
    params = getattr(getattr(model, "history", None), "params", None) or {}  # a custom `fit` may have none
    return int((params.get("steps") or 0) * (params.get("epochs") or 0))


def watches_batches(callbacks: Any) -> bool:
    """Returns whether any callback may look at the model, or change it, between two steps of an epoch."""
    return isinstance(callbacks, keras.callbacks.CallbackList) or any(
        map(_watches, tf.nest.flatten(callbacks or []))
    )


def _watches(callback: Any) -> bool:
    known = keras.callbacks
    if type(callback) in (known.ModelCheckpoint, known.BackupAndRestore):
        return bool(callback.save_freq != "epoch")
    hooks = (getattr(getattr(callback, name), "__func__", None) for name in _BATCH_HOOKS)
    defaults = (getattr(known.Callback, name) for name in _BATCH_HOOKS)
    return type(callback) is not known.ProgbarLogger and any(
        own is not default for own, default in zip(hooks, defaults)
    )


def _ungrouped(step: Step, batches: Sequence[Any]) -> Iterator[_Sent]:
    return (_Sent(call, True) for batch in batches for call in step.calls([batch]))


def _next_batches(batches: Iterator[Any], most: int) -> tuple[list[Any], Exception | None]:
    """Returns the batches to run, and what to raise after them: their source's error, or its end."""
    taken, failure = preview.take(batches, most)
    return taken, StopIteration() if failure is None and not taken else failure
