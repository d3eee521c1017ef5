"""Records of comma-separated values."""

import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.dtypes import STRING
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import numerals, string_arrays


@host_kernel("DecodeCSV")
def decode_csv(
    records: Tensor,
    defaults: list[Tensor],
    *,
    field_delim: str,
    use_quote_delim: bool,
    na_value: str,
    select_cols: Sequence[int],
) -> list[Tensor]:
    delimiter = as_bytes(field_delim)
    require(len(delimiter) == 1, f"field_delim is {field_delim!r}; it must be one byte")
    require(
        not select_cols or (len(select_cols) == len(defaults) and (np.diff([-1, *select_cols]) > 0).all()),
        "select_cols must hold a column number for each default, in rising order",
    )
    split = _splitter(delimiter, use_quote_delim, select_cols[-1] + 1 if select_cols else math.inf)
    table: list[bytes] = []
    for number, record in enumerate(records.flat):
        fields = split(record)
        row = [fields[at] for at in select_cols if at < len(fields)] if select_cols else fields
        if len(row) != len(defaults):
            raise invalid(f"record {number} has {len(row)} fields, but there are {len(defaults)} defaults")
        table += row
    blanks = {b"", as_bytes(na_value)}
    return [
        _column(table[at :: len(defaults)], at, default, blanks).reshape(records.shape)
        for at, default in enumerate(defaults)
    ]


@functools.lru_cache(maxsize=128)
def _splitter(delimiter: bytes, quoting: bool, needed: float) -> Callable[[bytes], list[bytes]]:
    """Returns a function that splits a record into fields, and refuses nothing beyond those `needed`.

    The `csv` module reads no bytes, and lets through stray quotes that TensorFlow refuses.
    """
    special = b'\r\n"' if quoting else b"\r\n"
    end = re.escape(delimiter)
    quoted = rb'"(?P<quoted>(?:[^"]++|"")*+)"|' if quoting else b""
    # Either one quoted field, or as many plain ones as follow each other.
    piece = re.compile(rb"[\r\n]*+(?:%s(?P<plain>[^%s]*))(?:%s|(?<!%s)\Z)" % (quoted, special, end, end))

    def split(record: bytes) -> list[bytes]:
        if len(record.translate(None, special)) == len(record):
            return record.split(delimiter) if record else []
        fields: list[bytes] = []
        position, stop = 0, len(record.rstrip(b"\r\n"))
        while position < stop and len(fields) < needed:
            if not (match := piece.match(record, position)):
                cure = "quote any field that holds a quote or a line break, and double the quotes inside"
                raise invalid(f"field {len(fields)} of {string_arrays.show(record)} is malformed; {cure}")
            plain = match["plain"]
            fields += [match["quoted"].replace(b'""', b'"')] if plain is None else plain.split(delimiter)
            position = match.end()
        return [*fields, b""] if record.endswith(delimiter) else fields

    return split


def _column(fields: list[bytes], column: int, default: Tensor, blanks: set[bytes]) -> Tensor:
    if default.ndim > 1 or default.size > 1:
        raise invalid(f"the default of field {column} must be one value or none")
    missing = [row for row, field in enumerate(fields) if field in blanks]
    if missing and not default.size:
        raise invalid(f"field {column} is missing in record {missing[0]}; give it a default")
    for row in missing:
        fields[row] = b"0"
    if default.dtype == STRING:
        values = strings(fields)
    else:
        values = numerals.parse(fields, default.dtype, lambda row: f"field {column} of record {row}")
    if missing:
        values[missing] = default
    return values
