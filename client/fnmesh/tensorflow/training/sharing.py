"""Divides the batches of a dataset among feeders, so that an epoch trains on each exactly once.

Every feeder reads the same batches, and claims the next that nobody has. A step marks its batch finished in
its own transaction, and fails if the batch already is. So a feeder can safely run any batch that another has
claimed and not finished, and needs no clock to tell whether that one has died.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.variables import to_array
from fnmesh_protos.errors import Error, failed_precondition, invalid

# A batch's serial number is its epoch times this, plus its position.
_EPOCH = 1 << 40
# The ledger remembers so many batches. One that is half as far behind is taken over.
_WINDOW = 64
_END = object()


class Ledger(tf.Module):  # type: ignore[misc]
    """The mesh's record of a shared dataset. Claims and steps use different variables, and so overlap."""

    def __init__(self) -> None:
        super().__init__()
        # The next serial to claim, and a checksum of the first batch of that epoch.
        self.cursor = tf.Variable(np.array([-1, 0], np.int64), trainable=False)
        # At each serial modulo the window, the greatest that is finished.
        self.finished = tf.Variable(np.full(_WINDOW, -1, np.int64), trainable=False)

    def claim(self, first: Any, checksum: Any) -> Any:
        """Returns the cursor and advances it, given an epoch's first serial and its checksum."""
        cursor = tf.where(self.cursor[0] < first, tf.stack([first, checksum]), self.cursor)
        is_own = (cursor[0] < first + _EPOCH) & (cursor[1] == checksum)
        self.cursor.assign(cursor + tf.cast(is_own, tf.int64) * np.array([1, 0], np.int64))
        return cursor

    def finish(self, serial: Any) -> Any:
        slot, finished = serial % _WINDOW, self.finished.read_value()
        tf.debugging.Assert(finished[slot] < serial, ["another feeder has finished this batch"])
        finished = tf.tensor_scatter_nd_update(finished, [[slot]], [serial])
        self.finished.assign(finished)
        return finished


class SharedDataset:
    """Give it to `fit` in place of its dataset, or call `run` for each epoch of a loop of your own."""

    def __init__(self, mesh: Any, dataset: Any, ledger: Ledger) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            raise invalid(f"share() takes a tf.data.Dataset of batches, not {type(dataset).__name__}")
        self.dataset = dataset
        self._mesh, self._ledger = mesh, ledger
        self._claim = MeshFunction(mesh, ledger.claim)
        self.epochs = 0  # that this feeder has begun
        self._guarded = functools.cache(self._with_guard)
        self._finished = np.full(_WINDOW, -1)  # as this feeder last saw it

    def run(self, step: Callable[[Any], Any]) -> Iterator[Any]:
        """Runs `step(batch)` on the mesh for this feeder's part of the next epoch, and yields its results."""
        return itertools.chain.from_iterable(self.epoch(self.dataset, step))

    def epoch(
        self, batches: Iterable[Any], step: Callable[[Any], Any], relaxes: bool = False
    ) -> Iterator[list[Any]]:
        """Yields, for each batch, the results of the steps that this feeder ran on reaching it."""
        guarded, first = self._guarded(step, relaxes), self.epochs * _EPOCH
        self.epochs += 1
        unfinished: dict[int, Any] = {}  # the batches that it has passed, and not seen finished
        claimed, checksum = -1, None
        for serial, (batch, following) in enumerate(
            itertools.pairwise(itertools.chain(batches, [_END])), first
        ):
            checksum = _checksum(batch) if checksum is None else checksum
            if claimed < serial:
                claimed = self._next_claim(first, checksum)
            unfinished[serial] = batch
            is_last = following is _END
            if len(unfinished) > _WINDOW or is_last:
                self._finished = self._ledger.finished.numpy()
            # The old ones come first, so that no batch is forgotten before it is finished.
            oldest = serial if is_last else serial - _WINDOW // 2 if claimed == serial else -1
            due = [own for own in unfinished if own <= oldest or own == claimed]
            results = [result for own in due for result in self._run(guarded, own, unfinished[own], claimed)]
            unfinished = {
                own: held for own, held in unfinished.items() if not self._is_finished(own, claimed)
            }
            yield results

    def _next_claim(self, first: int, checksum: int) -> int:
        serial, expected = self._claim(np.int64(first), np.int64(checksum)).numpy().tolist()
        if serial < first + _EPOCH and expected != checksum:
            raise failed_precondition(
                f"epoch {first // _EPOCH} of a shared dataset begins with another batch here than for an "
                "earlier feeder; give every shuffle a seed, have all feeders run the same code, and do "
                "random augmentation in the model"
            )
        return int(serial)

    def _is_finished(self, serial: int, claimed: int) -> bool:
        """A feeder begins a later epoch only once all of this one is finished."""
        return bool(self._finished[serial % _WINDOW] >= serial) or claimed // _EPOCH > serial // _EPOCH

    def _run(self, guarded: MeshFunction, serial: int, batch: Any, claimed: int) -> list[Any]:
        if self._is_finished(serial, claimed):
            return []
        try:
            result, finished = guarded(batch, np.int64(serial))
        except Error:
            self._finished = self._ledger.finished.numpy()
            if self._is_finished(serial, claimed):
                return []
            raise
        self._finished = finished.numpy()
        return [result]

    def _with_guard(self, step: Callable[[Any], Any], relaxes: bool) -> MeshFunction:
        def shared_step(batch: Any, serial: Any) -> Any:
            return step(batch), self._ledger.finish(serial)

        return MeshFunction(self._mesh, shared_step, relaxes)


def _checksum(batch: Any) -> int:
    checksum = 0
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if leaf is not None:
            array = to_array(leaf)
            checksum = zlib.crc32(
                b"".join(array.flat) if array.dtype == object else array.tobytes(), checksum
            )
    return checksum
