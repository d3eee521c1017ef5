"""Values that are not plain arrays: tensor lists, optionals, and the states of tables and variables."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.transport import shared_memory
from fnmesh_protos.values import Composite, Portable


class Opaque:
    """An immutable value with a portable form. A subclass names its kind: `class A(Opaque, kind="a")`.

    It is no `ABC`, since `isinstance` would then run Python code, several times for each variable of a call.
    """

    kind: ClassVar[str]
    _kinds: ClassVar[dict[str, type["Opaque"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            Opaque._kinds[kind] = cls

    @abstractmethod
    def parts(self) -> tuple[Any, ...]:
        """Returns the arrays and opaque values from which `from_parts` makes an equal value."""

    @classmethod
    @abstractmethod
    def from_parts(cls, *parts: Any) -> Any: ...


class Editable(Opaque):
    """The state of a large resource, which a small write must not copy.

    A write gives a new state that shares its base with the old one and holds the edits apart. They go
    into the base at the commit, when no other call can see it; an abort just drops them.
    """

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Roughly the memory that the state holds once committed, in constant time."""

    @abstractmethod
    def edits_since(self, committed: Any) -> tuple[Any, ...] | None:
        """Arrays from which `edited` turns the committed state into this one, or None if unrelated."""

    @classmethod
    @abstractmethod
    def edited(cls, committed: Any, *edits: Any) -> "Editable": ...

    def whole(self) -> Any:
        """Returns a variable's value as one array, on the device where it lies."""
        return np.asarray(self)

    def pinned(self) -> "Editable":
        """Returns an equal state that later commits leave as it is, given one that is committed."""
        copy: Editable = self.from_parts(*self.parts())
        return copy

    def prepare(self) -> Any:
        """Does whatever part of the commit could fail, such as a copy, and gives the state to commit."""
        return self

    @abstractmethod
    def commit(self) -> "Editable":
        """Folds the edits into the base, which ends the life of the older states. Must not fail."""


class Missing(Opaque, kind="missing"):
    """The state of a resource that was never assigned, or was destroyed."""

    def parts(self) -> tuple[Any, ...]:
        return ()

    @classmethod
    def from_parts(cls, *parts: Any) -> "Missing":
        return MISSING


MISSING = Missing()


def to_portable(value: Any) -> Portable:
    if type(value) in (np.ndarray, Composite):
        return cast(Portable, value)
    if isinstance(value, Opaque):
        return Composite(value.kind, tuple(map(to_portable, value.parts())))
    return np.asarray(value)


def from_portable(value: Portable) -> Any:
    if isinstance(value, Composite):
        if value.kind == shared_memory.REFERENCE_KIND:
            return shared_memory.from_reference(*map(from_portable, value.parts))
        return class_of(value.kind).from_parts(*map(from_portable, value.parts))
    return value


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a list or an optional with a change made to each of its arrays."""
    if not isinstance(value, Opaque):
        return change(value)
    return value.from_parts(*(map_arrays(part, change) for part in value.parts()))


def size_of(value: Any) -> int:
    """Returns the bytes of a value, or of its portable form."""
    if isinstance(value, Opaque):
        return value.nbytes if isinstance(value, Editable) else sum(map(size_of, value.parts()))
    if isinstance(value, Composite):
        return sum(map(size_of, value.parts))
    return int(value.nbytes + (sum(map(len, value.flat)) if value.dtype == dtypes.STRING else 0))


def pinned(state: Any) -> Any:
    """Returns a committed state in a form that later commits leave as it is."""
    return state.pinned() if isinstance(state, Editable) else state


def class_of(kind: str) -> type[Opaque]:
    return Opaque._kinds[kind]


def variable_value(state: Any) -> Any:
    """Returns the array that a variable's state stands for."""
    if state is MISSING:
        raise failed_precondition("the variable has no value: it was never assigned, or it was destroyed")
    return state.whole() if isinstance(state, Editable) else state
