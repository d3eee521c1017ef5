"""Looks at the first batches of a dataset, to see which of their sizes vary.

Leaving those open from the first trace saves a trace and a compilation. No other may be left open, whatever
the dataset's spec says, since Keras treats some fixed sizes differently, such as a last one that is 1.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

_BATCHES = 4


def look_ahead(batches: Iterator[Any], most: float) -> tuple[Iterator[Any], Any]:
    """Returns the same batches, and specs for the first if they differ in more than their rows.

    It fetches no more than `most`, since a source that keeps its position would lose those that go unused.
    """
    ahead, failure = take(batches, int(min(most, _BATCHES)))
    if failure is not None:
        return _failing_after(ahead, failure), None
    specs = [_common_spec(own) for own in zip(*map(tf.nest.flatten, ahead))]
    return itertools.chain(ahead, batches), specs if _has_open_sizes(specs) else None


def take(batches: Iterator[Any], most: int) -> tuple[list[Any], Exception | None]:
    """Returns the next batches, and what their source raised after them if it failed."""
    taken: list[Any] = []
    try:
        taken.extend(itertools.islice(batches, most))
    except Exception as exception:
        return taken, exception
    return taken, None


def _failing_after(batches: Sequence[Any], exception: Exception) -> Iterator[Any]:
    yield from batches
    raise exception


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
