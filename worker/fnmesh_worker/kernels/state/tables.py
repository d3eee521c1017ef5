"""Lookup tables.

An op that makes a handle gets the resource's state as an extra last input, and returns the state to use.
"""

import codecs
import functools
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_graph.asset_ops import INITIALIZE_FROM_TEXT
from fnmesh_graph.attrs import as_bytes
from fnmesh_protos import dtypes, murmur
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import Error, failed_precondition, invalid, not_found, unimplemented
from fnmesh_protos.tensors import Shape, Tensor, describe_shape, strings
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import State, host_kernel
from fnmesh_worker.kernels.text import numerals, string_arrays
from fnmesh_worker.values.opaque import MISSING
from fnmesh_worker.values.table_state import Cell, CellType, Flavor, Table, TableType, pairs

# The graph layer has already used these to choose the resource.
_NAMING = ("container", "shared_name", "use_node_name_sharing")
_TABLE = ("table_handle",)
# Column numbers with a meaning of their own in a vocabulary file.
_WHOLE_LINE, _LINE_NUMBER = -2, -1


@host_kernel("HashTableV2", "AnonymousHashTable", ignores=_NAMING)
def open_static(state: State, *, key_dtype: DType, value_dtype: DType) -> Table:
    return _open(state, _scalar_type(Flavor.STATIC, key_dtype, value_dtype))


@host_kernel("MutableHashTableV2", "AnonymousMutableHashTable", ignores=_NAMING)
def open_mutable(state: State, *, key_dtype: DType, value_dtype: DType) -> Table:
    return _open(state, _scalar_type(Flavor.MUTABLE, key_dtype, value_dtype))


@host_kernel("MutableHashTableOfTensorsV2", "AnonymousMutableHashTableOfTensors", ignores=_NAMING)
def open_mutable_of_vectors(
    state: State, *, key_dtype: DType, value_dtype: DType, value_shape: Shape
) -> Table:
    value = _cell_type(value_dtype, value_shape, "value_shape")
    require(len(value.shape) == 1, "value_shape must be that of a vector; use MutableHashTableV2 for scalars")
    return _open(state, TableType(Flavor.MUTABLE, CellType(key_dtype), value))


@host_kernel("MutableDenseHashTableV2", "AnonymousMutableDenseHashTable", ignores=_NAMING)
def open_dense(
    empty_key: Tensor,
    deleted_key: Tensor,
    state: State,
    *,
    value_dtype: DType,
    value_shape: Shape,
    initial_num_buckets: int,
    max_load_factor: float,
) -> Table:
    key = _cell_type(empty_key.dtype, empty_key.shape, "the shape of empty_key")
    require(empty_key.shape == deleted_key.shape, "empty_key and deleted_key must have the same shape")
    reserved = tuple(key.cells(np.stack([empty_key, deleted_key]), 2))
    require(reserved[0] != reserved[1], "empty_key and deleted_key are equal; choose two different keys")
    require(0 < max_load_factor < 1, f"max_load_factor is {max_load_factor}; it must be between 0 and 1")
    if initial_num_buckets < 4 or initial_num_buckets.bit_count() != 1:
        raise invalid(f"initial_num_buckets is {initial_num_buckets}; it must be a power of 2, at least 4")
    value = _cell_type(value_dtype, value_shape, "value_shape")
    return _open(state, TableType(Flavor.DENSE, key, value, reserved, initial_num_buckets, max_load_factor))


@functools.cache
def _scalar_type(flavor: Flavor, key: DType, value: DType) -> TableType:
    return TableType(flavor, CellType(key), CellType(value))


def _cell_type(dtype: DType, shape: Shape, name: str) -> CellType:
    if shape is None or len(shape) > 1 or min(shape, default=0) < 0:
        raise invalid(f"{name} is {describe_shape(shape)}; a table holds scalars, or vectors of a known size")
    return CellType(dtype, shape)


def _open(state: Any, wanted: TableType) -> Table:
    if state is MISSING:
        return Table.holding(wanted, {})
    table = _table(state)
    if (table.type.flavor, table.type.key, table.type.value) != (wanted.flavor, wanted.key, wanted.value):
        raise invalid(f"the resource is {table.type}, not {wanted}; give one of them another shared_name")
    return table


def _table(state: Any) -> Table:
    if state is MISSING:
        raise not_found("the table does not exist: it was never made, or it was destroyed")
    if not isinstance(state, Table):
        raise invalid("the resource is not a table; pass the handle that a table op made")
    return state


def _mutable(state: Any) -> Table:
    if (table := _table(state)).type.flavor is Flavor.STATIC:
        raise unimplemented("a static table cannot be changed; use a MutableHashTable")
    return table


def _static(state: Any) -> Table:
    if (table := _table(state)).type.flavor is not Flavor.STATIC:
        raise invalid(f"{table.type} has no initializer; insert or import its entries")
    return table


def _is_uninitialized(table: Table) -> bool:
    """Returns whether a table has yet to be initialized. No initializer may be empty, so the size tells."""
    return table.type.flavor is Flavor.STATIC and not table.size


def _check_dtypes(table: Table, key: DType, value: DType | None = None) -> None:
    for name, given, held in (("keys", key, table.type.key), ("values", value, table.type.value)):
        if given is not None and given != held.dtype:
            raise invalid(f"the {name} are {dtypes.name(given)}, but this is {table.type}; cast them")


def _keys(table: Table, keys: Tensor) -> tuple[list[Cell], tuple[int, ...]]:
    """Returns the keys as cells, and the shape in which they are arranged."""
    key = table.type.key
    batch = keys.shape[: max(keys.ndim - len(key.shape), 0)]
    if keys.shape != (*batch, *key.shape):
        raise invalid(f"the keys have the shape {describe_shape(keys.shape)}, but each must be {key}")
    cells = key.cells(keys, keys.size // key.size)
    if any(marker in cells for marker in table.type.reserved):
        raise invalid("a key equals the table's empty_key or deleted_key; choose those from outside the data")
    return cells, batch


def _entries(table: Table, keys: Tensor, values: Tensor) -> list[tuple[Cell, Cell]]:
    _check_dtypes(table, keys.dtype, values.dtype)
    cells, batch = _keys(table, keys)
    if values.shape != (wanted := (*batch, *table.type.value.shape)):
        raise invalid(
            f"the values have the shape {describe_shape(values.shape)}, not {describe_shape(wanted)}"
        )
    return list(zip(cells, table.type.value.cells(values, len(cells))))


@host_kernel("LookupTableFindV2")
def find(state: State, keys: Tensor, default: Tensor) -> Tensor:
    table = _table(state)
    _check_dtypes(table, keys.dtype, default.dtype)
    cells, batch = _keys(table, keys)
    value = table.type.value
    shape = (*batch, *value.shape)
    if default.shape not in (value.shape, shape):
        allowed = f"{describe_shape(value.shape)} or {describe_shape(shape)}"
        raise invalid(f"the default has the shape {describe_shape(default.shape)}; it must be {allowed}")
    if _is_uninitialized(table):
        raise failed_precondition("the table is not initialized; run its initializer first")
    defaults = value.cells(default, 1 if default.shape == value.shape else len(cells))
    # Only a mutable table has a default for each key. The others use the first for all.
    if table.type.flavor is not Flavor.MUTABLE or len(defaults) == 1:
        defaults = defaults[:1] * len(cells)
    found = table.find_or(cells, defaults)
    return value.stack(found).reshape(shape)


@host_kernel("LookupTableSizeV2")
def size(state: State) -> int:
    return _table(state).size


@host_kernel("LookupTableInsertV2", writes=_TABLE)
def insert(state: State, keys: Tensor, values: Tensor) -> Table:
    table = _mutable(state)
    return table.write(dict(_entries(table, keys, values)))


@host_kernel("LookupTableRemoveV2", writes=_TABLE)
def remove(state: State, keys: Tensor) -> Table:
    table = _mutable(state)
    _check_dtypes(table, keys.dtype)
    cells, _ = _keys(table, keys)
    return table.write(dict.fromkeys(cells))


@host_kernel("LookupTableImportV2", writes=_TABLE)
def import_entries(state: State, keys: Tensor, values: Tensor) -> Table:
    table = _table(state)
    if table.type.flavor is Flavor.STATIC:
        return _initialized(table, _entries(table, keys, values))
    if table.type.flavor is Flavor.MUTABLE:
        return Table.holding(table.type, dict(_entries(table, keys, values)))
    _check_dtypes(table, keys.dtype, values.dtype)
    widths = table.type.key.size, table.type.value.size
    if not keys.ndim or (keys.shape, values.shape) != tuple((len(keys), width) for width in widths):
        raise invalid(
            f"a dense table imports buckets: keys of shape [N, {widths[0]}] and values [N, {widths[1]}]"
        )
    entries = pairs(table.type, keys, values, len(keys))
    for marker in table.type.reserved:
        entries.pop(marker, None)
    return Table.holding(table.type, entries)


@host_kernel("LookupTableExportV2")
def export(state: State, *, Tkeys: DType, Tvalues: DType) -> tuple[Tensor, Tensor]:
    table = _table(state)
    _check_dtypes(table, Tkeys, Tvalues)
    if _is_uninitialized(table):
        raise Error(StatusCode.ABORTED, "the table is not initialized; run its initializer first")
    keys, values = table.arrays(table.entries())
    return _buckets(table.type, keys, values) if table.type.flavor is Flavor.DENSE else (keys, values)


def _buckets(table_type: TableType, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Lays the entries out as TensorFlow's open addressing would: it imports buckets without rehashing."""
    key, value = table_type.key, table_type.value
    count = table_type.min_buckets
    while len(keys) > count * table_type.max_load:
        count *= 2
    string_arrays.require_room(count * 8 * (key.size + value.size), "the buckets of the dense table")
    keys = keys.reshape(len(keys), key.size)
    taken: dict[int, None] = {}
    for row in keys.tolist():
        bucket, probes = _bucket_hash(row) % count, 0
        while bucket in taken:
            probes += 1
            bucket = (bucket + probes) % count
        taken[bucket] = None
    key_buckets = np.tile(key.stack(table_type.reserved[:1]).reshape(1, key.size), (count, 1))
    value_buckets = np.full((count, value.size), b"" if value.dtype == STRING else 0, value.dtype)
    key_buckets[list(taken)] = keys
    value_buckets[list(taken)] = values.reshape(len(keys), value.size)
    return key_buckets, value_buckets


def _bucket_hash(key: list[Any]) -> int:
    codes: list[int] = [murmur.murmur64(part) if isinstance(part, bytes) else part for part in key]
    return codes[0] if len(codes) == 1 else functools.reduce(murmur.combine, codes, 0)


@host_kernel("InitializeTableV2", writes=_TABLE)
def initialize(state: State, keys: Tensor, values: Tensor) -> Table:
    table = _static(state)
    return _initialized(table, _entries(table, string_arrays.with_rank(keys, 1, "keys"), values))


def _initialized(table: Table, listed: list[tuple[Cell, Cell]]) -> Table:
    require(len(listed) > 0, "a static table cannot be initialized with no entries; give at least one")
    entries: dict[Cell, Cell] = {}
    for key, value in listed:
        if entries.setdefault(key, value) != value:
            repeated = table.type.key.stack([key]).item()
            raise failed_precondition(f"the key {repeated!r} is given two different values; list it once")
    if _is_uninitialized(table):
        return Table.holding(table.type, entries)
    if entries != table.entries():
        raise failed_precondition("the table was already initialized with different data; make a new table")
    return table


@host_kernel(INITIALIZE_FROM_TEXT, writes=_TABLE)
def initialize_from_text(
    state: State,
    contents: Tensor,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: str,
    offset: int,
) -> Table:
    table = _static(state)
    require(len(as_bytes(delimiter)) == 1, f"the delimiter is {delimiter!r}; it must be one byte")
    lines = _lines(string_arrays.scalar(contents, "contents"), vocab_size)
    # As in TensorFlow, a table that is already filled keeps what it has, whatever the file says.
    if table.size:
        return table
    keys = _column(lines, key_index, table.type.key.dtype, as_bytes(delimiter), offset)
    values = _column(lines, value_index, table.type.value.dtype, as_bytes(delimiter), offset)
    return _initialized(table, _entries(table, keys, values))


def _lines(contents: bytes, vocab_size: int) -> list[bytes]:
    lines = contents.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"").split(b"\n")
    if not lines[-1]:
        lines.pop()
    if vocab_size != -1:
        require(len(lines) >= vocab_size, f"vocab_size is {vocab_size}, but the file has {len(lines)} lines")
        lines = lines[:vocab_size]
    if not lines:
        raise Error(StatusCode.OUT_OF_RANGE, "the vocabulary file is empty; give it at least one line")
    if b"" in lines:
        raise invalid(f"line {lines.index(b'') + 1} of the vocabulary file is empty; remove it")
    return lines


def _column(lines: list[bytes], index: int, dtype: DType, delimiter: bytes, offset: int) -> Tensor:
    if index == _LINE_NUMBER:
        require(dtype == np.int64, f"line numbers are int64, but the table needs {dtypes.name(dtype)}")
        return np.arange(len(lines)) + offset
    if index == _WHOLE_LINE:
        require(dtype.kind in "Oi", f"a whole line is a string or an integer, but the table needs {dtype}")
        fields = lines
    else:
        rows = [line.split(delimiter) for line in lines]
        if short := [number for number, row in enumerate(rows, 1) if len(row) <= index]:
            raise invalid(
                f"line {short[0]} of the vocabulary file has no column {index}; check the delimiter"
            )
        fields = [row[index] for row in rows]
    if dtype == STRING:
        return strings(fields)
    require(dtype.kind in "if", f"a vocabulary file cannot hold {dtype} values; use integers or floats")
    numbers = numerals.parse(fields, dtype, lambda at: f"a field in line {at + 1} of the vocabulary file")
    # TensorFlow adds the offset to int32 fields too, though not to int64 ones.
    return numbers + offset if dtype == np.int32 else numbers
