"""Reads the FlatBuffers in which the fast tokenizers keep their models, and caches what is read.

A model is a client's data. It is read only by Python, where an index out of range is an exception.
"""

import collections
import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import flatbuffers

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import inline_budget
from fnmesh_worker.memory import budget

Model = TypeVar("Model")

CACHED_MODELS = 16
_OFFSET_BYTES = 4
# What a model may take once it is read, for each of its bytes.
_GROWTH = 16


class MalformedError(Exception):
    """A model contradicts itself."""


class Fields:
    """A table of a FlatBuffer. Its fields are numbered in the order of its schema."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        """`reference` is where the offset to the table is stored."""
        self._data = data
        self._table = flatbuffers.Table(data, reference + struct.unpack_from("<I", data, reference)[0])

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, code: str, default: int = 0) -> Any:
        """`code` is the field's format character in the `struct` module."""
        if not (offset := self._offset(field)):
            return default
        return struct.unpack_from(f"<{code}", self._data, self._table.Pos + offset)[0]

    def table(self, field: int) -> "Fields | None":
        return Fields(self._data, self._table.Pos + offset) if (offset := self._offset(field)) else None

    def numbers(self, field: int, code: Any, per_item: int = 1) -> Any:
        """Returns a view of a vector whose items are each so many numbers. An absent one is empty."""
        start, count = self._extent(field)
        size = count * per_item * struct.calcsize(code)
        if start + size > len(self._data):
            raise MalformedError("a vector runs past its end")
        return memoryview(self._data)[start : start + size].cast(code)

    def text(self, field: int) -> bytes:
        return bytes(self.numbers(field, "B"))

    def texts(self, field: int) -> list[bytes]:
        start, count = self._extent(field)
        found, room = [], len(self._data)
        for index in range(count):
            found.append(self._table.String(start + index * _OFFSET_BYTES))
            if (room := room - len(found[-1]) - 1) < 0:
                raise MalformedError("its strings overlap")
        return found

    def _extent(self, field: int) -> tuple[int, int]:
        offset = self._offset(field)
        return (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)


class ModelCache(Generic[Model]):
    """The latest models of one kind, by their contents. An op is given its model anew at every call."""

    def __init__(self, kind: str, read: Callable[[Fields], Model]) -> None:
        self._kind = kind
        self._read = read
        self._known: collections.deque[tuple[bytes, Model]] = collections.deque(maxlen=CACHED_MODELS)

    @contextlib.contextmanager
    def open(self, tensor: Tensor) -> Iterator[Model]:
        """Gives the model, and reports a flaw that comes to light while it is read or used."""
        try:
            yield self._model(tensor.tobytes())
        except MalformedError as error:
            raise self._malformed(str(error)) from None
        except IndexError:
            raise self._malformed("an index in it is out of range") from None

    def _model(self, data: bytes) -> Model:
        # To compare megabytes takes a tenth of the time to hash them. The copy is for other threads' sake.
        for known, model in self._known.copy():
            if known == data:
                return model
        inline_budget.require()
        budget.reserve(_GROWTH * len(data))
        try:
            model = self._read(Fields(data))
        except (struct.error, TypeError):
            raise MalformedError("an offset in it is out of range") from None
        self._known.appendleft((data, model))
        return model

    def _malformed(self, cause: str) -> Error:
        return invalid(f"the {self._kind} model is malformed: {cause}; build it again with tensorflow-text")
