"""Gathers the features of a batch of Examples or SequenceExamples into dense, sparse and ragged tensors."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.text import string_arrays, wire_fields

# For each part of a result, such as the indices of a sparse tensor, that part of every feature.
Parts = tuple[list[Tensor], ...]

# Field numbers in example.proto. An Example has its features where a SequenceExample has its context.
_FEATURES, _FEATURE_LISTS = 1, 2


class _Column(NamedTuple):
    """The values that the records hold under one key."""

    rows: Tensor  # of the records that have the key, in rising order
    lengths: list[int]  # for each of those rows
    values: Tensor


class Batch:
    """A batch of serialized records. A scalar is a batch of one whose results have no batch dimension."""

    def __init__(self, serialized: Tensor, names: Tensor | None = None) -> None:
        require(serialized.ndim <= 1, "the serialized records must be a scalar or a vector; flatten them")
        self._records = serialized.ravel().tolist()
        self._names = [] if names is None else names.ravel().tolist()
        if names is not None and (names.ndim > 1 or names.size not in (0, serialized.size)):
            raise invalid(
                f"{serialized.size} records have {names.size} names; give a name to each, or to none"
            )
        self.size, self.is_scalar = serialized.size, serialized.ndim == 0

    def entries(self, field: int) -> tuple[list[bytes], Tensor, Tensor]:
        """Returns the key, the row and the value of each entry in one of the records' maps."""
        return wire_fields.gather_map(self._records, (field, wire_fields.ITEMS), self._record)

    def place(self, key: str, row: int) -> str:
        return f"feature {key!r} of {self._record(row)}"

    def _record(self, row: int) -> str:
        return f"record {string_arrays.show(self._names[row]) if self._names else row}"

    def per_record(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Returns the counts of some rows, with zero for the other records."""
        if len(rows) == self.size:
            return np.array(counts, np.int64)
        result = np.zeros(self.size, np.int64)
        result[rows] = counts
        return result

    def sparse_layout(self, rows: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
        """Returns the indices and the shape of a sparse feature that has so many values in some rows."""
        if counts.count(1) == self.size:
            return self._one_in_each
        return string_arrays.sparse_layout(self.per_record(rows, counts))

    @functools.cached_property
    def _one_in_each(self) -> tuple[Tensor, Tensor]:
        """The layout that most features have."""
        return string_arrays.sparse_layout(np.ones(self.size, np.int64))

    def require_in_all(self, rows: Tensor, key: str, cure: str) -> None:
        if len(rows) < self.size:
            row = int(np.setdiff1d(np.arange(self.size), rows)[0])
            raise invalid(f"{self.place(key, row)} is missing; add it, or {cure}")

    def splits(self, lengths: Tensor) -> Tensor:
        return lengths[:0] if self.is_scalar else string_arrays.splits_of(lengths)

    def dense(self, x: Tensor) -> Tensor:
        return x[0, ...] if self.is_scalar else x

    def sparse(self, indices: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (indices[:, 1:], values, shape[1:]) if self.is_scalar else (indices, values, shape)


class _Entries:
    """The entries of the records' maps, by key. Of a key that a record repeats, the last value stays."""

    def __init__(self, keys: list[bytes], rows: Tensor, values: Tensor) -> None:
        numbers: defaultdict[bytes, int] = defaultdict(itertools.count().__next__)
        labels = np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))
        # NumPy sorts integers of up to 16 bits in linear time.
        order = labels.astype(np.min_scalar_type(len(numbers))).argsort(kind="stable")
        labels, rows = labels[order], rows[order]
        if np.count_nonzero(is_repeated := (labels[:-1] == labels[1:]) & (rows[:-1] == rows[1:])):
            kept = np.append(~is_repeated, True)
            order, labels, rows = order[kept], labels[kept], rows[kept]
        bounds = labels.searchsorted(np.arange(len(numbers) + 1)).tolist()
        self._spans = dict(zip(numbers, map(slice, bounds, bounds[1:])))
        self._rows, self._values = rows, values[order].tolist()

    def under(self, key: str) -> tuple[Tensor, list[bytes]]:
        """Returns the rows that have a key, in rising order, and the serialized value in each."""
        span = self._spans.get(as_bytes(key), slice(0))
        return self._rows[span], self._values[span]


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

    def __init__(self, batch: Batch, *, is_context: bool = False) -> None:
        self._batch = batch
        keys, rows, features = batch.entries(_FEATURES)
        self._entries = self._dense_entries = _Entries(keys, rows, features)
        # TensorFlow passes over an entry that holds no kind of list: in a batch, only for a dense feature.
        if not is_context and not all(features.tolist()):
            kept = features.astype(bool)
            self._dense_entries = _Entries(list(itertools.compress(keys, kept)), rows[kept], features[kept])
            if batch.is_scalar:
                self._entries = self._dense_entries

    def sparse(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        results = []
        for rows, lengths, values in self._read(self._entries, keys, dtypes):
            indices, shape = self._batch.sparse_layout(rows, lengths)
            results.append(self._batch.sparse(indices, values, shape))
        return _by_part(results, 3)

    def ragged(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        results = [
            (values, self._batch.splits(self._batch.per_record(rows, lengths)))
            for rows, lengths, values in self._read(self._entries, keys, dtypes)
        ]
        return _by_part(results, 2)

    def dense(self, keys: Sequence[str], defaults: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        columns = self._read(self._dense_entries, keys, [default.dtype for default in defaults])
        return [
            self._batch.dense(
                self._variable(key, column, default, _known(shape[1:], key))
                if shape and shape[0] < 0
                else self._fixed(key, column, default, _known(shape, key))
            )
            for key, column, default, shape in _per_key(keys, columns, defaults, shapes)
        ]

    def _read(self, entries: _Entries, keys: Sequence[str], dtypes: Sequence[DType]) -> list[_Column]:
        """Returns the column of each key. All those of one dtype are parsed together."""
        groups: defaultdict[DType, list[str]] = defaultdict(list)
        for key, dtype in _per_key(keys, dtypes):
            groups[dtype].append(key)
        columns = {dtype: iter(self._read_group(entries, group, dtype)) for dtype, group in groups.items()}
        return [next(columns[dtype]) for dtype in dtypes]

    def _read_group(self, entries: _Entries, keys: list[str], dtype: DType) -> list[_Column]:
        found = [*map(entries.under, keys)]

        def place(at: int) -> str:
            owners = [(key, row) for key, (rows, _) in zip(keys, found) for row in rows.tolist()]
            return self._batch.place(*owners[at])

        features = [*itertools.chain.from_iterable(held for _, held in found)]
        values, lengths = wire_fields.gather_lists(features, dtype, place)
        columns, features_before, values_before = [], 0, 0
        for rows, _ in found:
            own = lengths[features_before : features_before + len(rows)]
            count = sum(own)
            columns.append(_Column(rows, own, values[values_before : values_before + count]))
            features_before, values_before = features_before + len(rows), values_before + count
        return columns

    def _fixed(self, key: str, column: _Column, default: Tensor, shape: tuple[int, ...]) -> Tensor:
        if default.size and default.shape != shape:
            found = f"{describe_shape(default.shape)}; it must be {describe_shape(shape)}"
            raise invalid(f"the default of feature {key!r} has the shape {found}")
        (rows, lengths, values), size = column, math.prod(shape)
        if lengths.count(size) < len(lengths):
            row, length = next(pair for pair in zip(rows.tolist(), lengths) if pair[1] != size)
            raise invalid(f"{self._batch.place(key, row)} has {length} values; its shape needs {size}")
        values = values.reshape(len(rows), *shape)
        if len(rows) == self._batch.size:
            return values
        if not default.size:
            self._batch.require_in_all(rows, key, "give it a default value")
        string_arrays.require_room(self._batch.size * default.nbytes, "a feature's defaults")
        result = default[np.newaxis].repeat(self._batch.size, 0)
        result[rows] = values
        return result

    def _variable(self, key: str, column: _Column, filler: Tensor, step_shape: tuple[int, ...]) -> Tensor:
        require(filler.size == 1, f"feature {key!r} has a variable length, so its default must be one value")
        require(0 not in step_shape, f"feature {key!r} has a dimension of size 0; make each positive")
        lengths = self._batch.per_record(column.rows, column.lengths)
        steps, left_over = np.divmod(lengths, size := math.prod(step_shape))
        if left_over.any():
            raise invalid(
                f"{self._batch.place(key, int(left_over.argmax()))} needs a multiple of {size} values"
            )
        return _padded(column.values, steps, step_shape, filler.reshape(()))


class SequenceFeatures:
    """The feature lists of SequenceExamples."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._entries = _Entries(*batch.entries(_FEATURE_LISTS))

    def sparse(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        results = []
        for values, lengths, counts in itertools.starmap(self._steps, _per_key(keys, dtypes)):
            outer, outer_shape = string_arrays.sparse_layout(counts)
            inner, inner_shape = string_arrays.sparse_layout(lengths)
            indices = np.hstack([outer.repeat(lengths, 0), inner[:, 1:]])
            results.append(self._batch.sparse(indices, values, np.append(outer_shape, inner_shape[1])))
        return _by_part(results, 3)

    def ragged(self, keys: Sequence[str], dtypes: Sequence[DType]) -> Parts:
        """Returns the values, the splits between records, and the splits between steps."""
        results = [
            (values, self._batch.splits(counts), string_arrays.splits_of(lengths))
            for values, lengths, counts in itertools.starmap(self._steps, _per_key(keys, dtypes))
        ]
        return _by_part(results, 3)

    def dense(
        self, keys: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[Shape], optional: Collection[str]
    ) -> Parts:
        """Returns the padded values, and the number of steps in each record."""
        results = []
        for key, dtype, shape in _per_key(keys, dtypes, shapes):
            values, lengths, counts = self._steps(key, dtype)
            size = math.prod(_known(shape, key))
            if key not in optional:
                self._batch.require_in_all(self._entries.under(key)[0], key, "set allow_missing")
            if (wrong := lengths != size).any():
                place = self._place(key, counts, int(wrong.argmax()))
                raise invalid(f"{place} has {lengths[wrong][0]} values; its shape needs {size}")
            padded = _padded(values, counts, shape, np.array(b"" if dtype == STRING else 0, dtype))
            results.append((self._batch.dense(padded), self._batch.dense(counts)))
        return _by_part(results, 2)

    def _steps(self, key: str, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the values of all the records, the length of each step, and the steps in each record."""
        rows, lists = self._entries.under(key)
        steps, held = wire_fields.gather(
            lists, (wire_fields.ITEMS,), lambda at: self._batch.place(key, rows[at])
        )
        counts = self._batch.per_record(rows, held)
        values, lengths = wire_fields.gather_lists(
            steps.tolist(), dtype, lambda at: self._place(key, counts, at)
        )
        return values, np.array(lengths, np.int64), counts

    def _place(self, key: str, counts: Tensor, position: int) -> str:
        row, step = string_arrays.sparse_layout(counts)[0][position].tolist()
        return f"step {step} of {self._batch.place(key, row)}"
