"""Looks at the first batches of a dataset, to see which of their sizes vary.

Leaving those open from the first trace saves a trace and a compilation. No other may be left open, whatever
the dataset's spec says, since Keras treats some fixed sizes differently, such as a last one that is 1.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

_BATCHES = 4


class Preview:
    """Looks ahead once, in the first dataset whose batches may vary."""

    def __init__(self) -> None:
        self._varying_specs: Any = None
        self._source: weakref.ref[Iterator[Any]] | None = None
        self._ahead: deque[Any] = deque()  # what that gave, and perhaps at last what it raised

    def take(self, batches: Iterator[Any], count: int) -> tuple[list[Any], Any]:
        """Returns the next batches, which are fewer at the end, and their specs if their sizes vary."""
        if self._source is None and may_vary(batches):
            self._source = weakref.ref(batches)
            self._look_ahead(batches)
        taken = []
        if self._ahead and self._source is not None and self._source() is batches:
            taken = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
            if isinstance(taken[-1], Exception):
                raise taken[-1]
        taken += itertools.islice(batches, count - len(taken))
        return taken, self._varying_specs if self._varying_specs and may_vary(batches) else None

    def _look_ahead(self, batches: Iterator[Any]) -> None:
        try:
            self._ahead.extend(itertools.islice(batches, _BATCHES))
        except Exception as exception:
            self._ahead.append(exception)
            return
        specs = [_common_spec(own) for own in zip(*map(tf.nest.flatten, self._ahead))]
        self._varying_specs = specs if _has_open_sizes(specs) else None


def may_vary(batches: Any) -> bool:
    """Returns whether the batches of a dataset may differ in more than their number of rows.

    Otherwise the full batches get code that is compiled for their shape, which runs faster.
    """
    return _has_open_sizes(tf.nest.flatten(getattr(batches, "element_spec", None)))


def _has_open_sizes(specs: Sequence[Any]) -> bool:
    dense = [spec for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank]
    return any(not spec.shape[1:].is_fully_defined() for spec in dense)


def _common_spec(values: Sequence[Any]) -> Any:
    if values[0] is None:
        return None
    first, *others = map(tf.type_spec_from_value, values)
    return first.most_specific_common_supertype(others) or first
