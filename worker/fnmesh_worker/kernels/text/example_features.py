"""Gathers the features of a batch of Examples or SequenceExamples into dense, sparse and ragged tensors."""

import math
from collections.abc import Collection, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_protos.tf.example_pb2 import Feature, FeatureLists, Features
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.text import string_arrays

Record = TypeVar("Record", bound=Message)
# For each part of a result, such as the indices of a sparse tensor, that part of every feature.
Parts = tuple[list[Tensor], ...]

_LIST_FIELDS = {STRING: "bytes_list", np.dtype(np.float32): "float_list", np.dtype(np.int64): "int64_list"}


class Batch:
    """A batch of serialized records. A scalar is a batch of one whose results have no batch dimension."""

    def __init__(self, serialized: Tensor, names: Tensor | None = None) -> None:
        require(serialized.ndim <= 1, "the serialized records must be a scalar or a vector; flatten them")
        self._serialized = serialized
        self._names = [] if names is None else names.ravel().tolist()
        if names is not None and (names.ndim > 1 or names.size not in (0, serialized.size)):
            raise invalid(
                f"{serialized.size} records have {names.size} names; give a name to each, or to none"
            )
        self.is_scalar = serialized.ndim == 0

    def parse(self, kind: type[Record]) -> list[Record]:
        records: list[Record] = []
        try:
            for item in self._serialized.flat:
                records.append(kind.FromString(item))
        except DecodeError:
            raise invalid(f"{self._record(len(records))} is not a serialized {kind.__name__}") from None
        return records

    def place(self, key: str, row: int) -> str:
        return f"feature {key!r} of {self._record(row)}"

    def _record(self, row: int) -> str:
        return f"record {string_arrays.show(self._names[row]) if self._names else row}"

    def values(self, feature: Feature | None, dtype: DType, key: str, row: int) -> list[Any] | None:
        """Returns a feature's values.

        None stands for a feature that is absent, or that holds no kind of list.
        """
        if feature is None or (held := feature.WhichOneof("kind")) is None:
            return None
        if held != _LIST_FIELDS[dtype]:
            raise invalid(
                f"{self.place(key, row)} is a {held}, but its dtype asks for a {_LIST_FIELDS[dtype]}"
            )
        return list(getattr(feature, held).value)

    def splits(self, lengths: Tensor) -> Tensor:
        return lengths[:0] if self.is_scalar else string_arrays.splits_of(lengths)

    def dense(self, x: Tensor) -> Tensor:
        return x[0, ...] if self.is_scalar else x

    def sparse(self, indices: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (indices[:, 1:], values, shape[1:]) if self.is_scalar else (indices, values, shape)


def _by_part(results: Sequence[Sequence[Tensor]], count: int) -> Parts:
    return tuple([result[part] for result in results] for part in range(count))


def _per_key(keys: Sequence[str], *settings: Sequence[Any]) -> list[tuple[Any, ...]]:
    if any(len(setting) != len(keys) for setting in settings):
        raise invalid(
            f"the keys {list(keys)} do not match their dtypes, shapes or defaults; give one for each"
        )
    return list(zip(keys, *settings))


def _known(shape: Shape, key: str) -> tuple[int, ...]:
    if shape is None or any(size < 0 for size in shape):
        raise invalid(
            f"feature {key!r} has the shape {describe_shape(shape)}; give the size of each dimension"
        )
    return shape


def _padded(values: Tensor, steps: Tensor, step_shape: Sequence[int], filler: Tensor) -> Tensor:
    """Stacks rows that hold different numbers of steps, filling them up to the longest."""
    shape = (len(steps), int(steps.max(initial=0)), *step_shape)
    string_arrays.require_room(math.prod(shape) * filler.itemsize, "a padded feature")
    result = np.full(shape, filler, filler.dtype)
    result[np.arange(shape[1]) < steps[:, None]] = values.reshape(steps.sum(), *step_shape)
    return result


class FlatFeatures:
    """The features of Examples, or the contexts of SequenceExamples."""

    def __init__(self, batch: Batch, records: Sequence[Features]) -> None:
        self._batch = batch
        self._maps = [record.feature for record in records]

    def sparse(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        results = []
        for values, lengths in starmap(self._uneven, _per_key(keys, dtypes)):
            indices, shape = string_arrays.sparse_layout(lengths)
            results.append(self._batch.sparse(indices, values, shape))
        return _by_part(results, 3)

    def ragged(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        columns = starmap(self._uneven, _per_key(keys, dtypes))
        return _by_part([(values, self._batch.splits(lengths)) for values, lengths in columns], 2)

    def dense(self, keys: Sequence[str], defaults: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        return [
            self._batch.dense(
                self._variable(key, default, _known(shape[1:], key))
                if shape and shape[0] < 0
                else self._fixed(key, default, _known(shape, key))
            )
            for key, default, shape in _per_key(keys, defaults, shapes)
        ]

    def _rows(self, key: str, dtype: DType) -> list[list[Any] | None]:
        found, read = (
            [features.get(key) for features in self._maps],
            attrgetter(f"{_LIST_FIELDS[dtype]}.value"),
        )
        # Only a feature that seems empty can be of another kind.
        return [
            (feature is not None and read(feature)[:]) or self._batch.values(feature, dtype, key, row)
            for row, feature in enumerate(found)
        ]

    def _uneven(self, key: str, dtype: DType) -> tuple[Tensor, Tensor]:
        rows = [values or [] for values in self._rows(key, dtype)]
        return string_arrays.flatten(rows, dtype), string_arrays.lengths_of(rows)

    def _fixed(self, key: str, default: Tensor, shape: tuple[int, ...]) -> Tensor:
        if default.size and default.shape != shape:
            found = f"{describe_shape(default.shape)}; it must be {describe_shape(shape)}"
            raise invalid(f"the default of feature {key!r} has the shape {found}")
        size, fallback = math.prod(shape), default.ravel().tolist()
        string_arrays.require_room(len(self._maps) * default.nbytes, "a feature's defaults")
        rows = []
        for row, values in enumerate(self._rows(key, default.dtype)):
            if values is None and not fallback:
                raise invalid(f"{self._batch.place(key, row)} is missing; add it, or give it a default value")
            if values is not None and len(values) != size:
                raise invalid(
                    f"{self._batch.place(key, row)} has {len(values)} values; its shape needs {size}"
                )
            rows.append(fallback if values is None else values)
        return string_arrays.flatten(rows, default.dtype).reshape(len(rows), *shape)

    def _variable(self, key: str, filler: Tensor, step_shape: tuple[int, ...]) -> Tensor:
        require(filler.size == 1, f"feature {key!r} has a variable length, so its default must be one value")
        require(0 not in step_shape, f"feature {key!r} has a dimension of size 0; make each positive")
        values, lengths = self._uneven(key, filler.dtype)
        steps, left_over = np.divmod(lengths, size := math.prod(step_shape))
        if left_over.any():
            raise invalid(
                f"{self._batch.place(key, int(left_over.argmax()))} needs a multiple of {size} values"
            )
        return _padded(values, steps, step_shape, filler.reshape(()))


class SequenceFeatures:
    """The feature lists of SequenceExamples."""

    def __init__(self, batch: Batch, records: Sequence[FeatureLists]) -> None:
        self._batch = batch
        self._maps = [record.feature_list for record in records]

    def sparse(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        results = []
        for key, dtype in _per_key(keys, dtypes):
            steps, counts = self._steps(key, dtype)
            outer, outer_shape = string_arrays.sparse_layout(counts)
            inner, inner_shape = string_arrays.sparse_layout(string_arrays.lengths_of(steps))
            indices = np.hstack([outer[inner[:, 0]], inner[:, 1:]])
            shape = np.append(outer_shape, inner_shape[1])
            results.append(self._batch.sparse(indices, string_arrays.flatten(steps, dtype), shape))
        return _by_part(results, 3)

    def ragged(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        """Returns the values, the splits between records, and the splits between steps."""
        results = []
        for key, dtype in _per_key(keys, dtypes):
            steps, counts = self._steps(key, dtype)
            splits = self._batch.splits(counts), string_arrays.splits_of(string_arrays.lengths_of(steps))
            results.append((string_arrays.flatten(steps, dtype), *splits))
        return _by_part(results, 3)

    def dense(
        self, keys: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[Shape], optional: Collection[str]
    ) -> Parts:
        """Returns the padded values, and the number of steps in each record."""
        results = []
        for key, dtype, shape in _per_key(keys, dtypes, shapes):
            steps, counts = self._steps(key, dtype)
            size = math.prod(_known(shape, key))
            for row, sequence in enumerate(string_arrays.cut(steps, counts)):
                if key not in optional and key not in self._maps[row]:
                    raise invalid(f"{self._batch.place(key, row)} is missing; add it, or set allow_missing")
                if any(len(step) != size for step in sequence):
                    raise invalid(f"each step of {self._batch.place(key, row)} needs {size} values")
            filler = np.array(b"" if dtype == STRING else 0, dtype)
            padded = _padded(string_arrays.flatten(steps, dtype), counts, shape, filler)
            results.append((self._batch.dense(padded), self._batch.dense(counts)))
        return _by_part(results, 2)

    def _steps(self, key: str, dtype: DType) -> tuple[list[list[Any]], Tensor]:
        """Returns the steps of all the records in turn, and how many belong to each record."""
        sequences = [lists[key].feature if key in lists else () for lists in self._maps]
        steps = [
            self._batch.values(step, dtype, key, row) or []
            for row, sequence in enumerate(sequences)
            for step in sequence
        ]
        return steps, string_arrays.lengths_of(sequences)
