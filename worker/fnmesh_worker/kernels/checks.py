"""Checks and randomness that work alike on the host and inside compiled code."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor

# Seeds are counted up from one another. This odd factor takes those of a branch or loop far from the rest.
ENTROPY_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class UntraceableError(Exception):
    """A loop cannot be compiled, because a shape in it depends on the data or changes between steps."""


@dataclass(frozen=True)
class PartlyKnown:
    """A traced vector of integers, of which some are known while tracing."""

    traced: Any
    known: list[int | None]

    def concrete(self) -> NoReturn:
        raise UntraceableError("a shape depends on a value that changes within the loop")


@dataclass
class Trace:
    """What kernels share while they are traced into one compiled program."""

    entropy: Any  # uint64[3]: two words that differ for each run, and a zero
    conditions: list[Any] = field(default_factory=list)
    seeds_drawn: int = 0
    vectors: dict[int, PartlyKnown] = field(default_factory=dict)  # by the id of the traced vector
    zeros: dict[DType, Any] = field(default_factory=dict)

    def passed(self) -> Any:
        return jnp.stack(self.conditions).all() if self.conditions else np.True_


_current: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(entropy: Any) -> Iterator[Trace]:
    trace = Trace(entropy)
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def note_elements(vector: Any, known: list[int | None]) -> None:
    """Remembers those elements of a traced vector that are known."""
    _current.get().vectors[id(vector)] = PartlyKnown(vector, known)


def partly_known(vector: Any) -> PartlyKnown:
    return _current.get().vectors.get(id(vector)) or PartlyKnown(vector, [None] * vector.size)


def require(condition: Any, message: str | Callable[[], str]) -> None:
    """Fails with INVALID_ARGUMENT unless the condition, a bool or an array of them, holds throughout.

    Compiled code only notes that a condition failed. Its nodes are then run again one by one, so a
    `message` function always sees concrete values.
    """
    if condition is True:
        return
    if is_traced(condition):
        _current.get().conditions.append(condition.all())
    elif not np.asarray(condition).all():
        raise invalid(message if isinstance(message, str) else message())


def all_in_range(indices: Tensor, size: int) -> bool:
    """Returns whether every index is in [0, size)."""
    # On the few indices of a batch, `min` and `max` would take three times as long.
    return not indices.size or (indices.item(indices.argmin()) >= 0 and indices.item(indices.argmax()) < size)


def require_in_range(indices: Any, size: int, name: str = "indices") -> None:
    """Fails unless every index is in [0, size). NumPy would wrap a negative one, and XLA would clamp."""

    def message() -> str:
        values = np.asarray(indices)
        at = np.argwhere((values < 0) | (values >= size))[0].tolist()
        return f"{name}{at or ''} = {values[tuple(at)]} is not in [0, {size})"

    if type(indices) is np.ndarray and all_in_range(indices, size):
        return
    require(
        (indices >= 0) & (indices <= min(size - 1, np.iinfo(indices.dtype).max))
        if size
        else indices.size == 0,
        message,
    )


def unknown_zero(dtype: DType) -> Any:
    """Returns a traced zero whose value the compiler cannot know."""
    trace = _current.get()
    if dtype not in trace.zeros:
        trace.zeros[dtype] = trace.entropy[2].astype(dtype)
    return trace.zeros[dtype]


def new_entropy() -> Any:
    return np.frombuffer(secrets.token_bytes(16) + bytes(8), np.uint64)


def next_entropy() -> Any:
    """Returns entropy that differs at every use."""
    trace = _current.get(None)
    if trace is None:
        return new_entropy()
    entropy = upcoming_entropy()
    trace.seeds_drawn += 1
    return entropy


def upcoming_entropy() -> Any:
    """Returns what `next_entropy` will, without making the compiled code count as random."""
    trace = _current.get()
    return trace.entropy + np.array([trace.seeds_drawn + 1, 0, 0], np.uint64)


def fresh_seed() -> Any:
    """Returns a new uint64[2], for ops whose numbers need only the right distribution."""
    return next_entropy()[:2]
