"""Joining, splitting, slicing and measuring strings."""

import math
import re
from collections.abc import Sequence

import numpy as np
from grpc import StatusCode

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor, describe_shape, strings
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import numerals, string_arrays

Sparse = tuple[Tensor, Tensor, Tensor]

_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))
_UTF8_CHARACTER = re.compile(rb"(?s).[\x80-\xbf]*")


@host_kernel("StringLength")
def length(x: Tensor, *, unit: str) -> Tensor:
    items = x.ravel().tolist()
    if unit == "UTF8_CHAR":
        items = [item.translate(None, _UTF8_CONTINUATIONS) for item in items]
    return string_arrays.lengths_of(items).reshape(x.shape)


@host_kernel("StringStrip")
def strip(x: Tensor) -> Tensor:
    return string_arrays.each(bytes.strip, x)


@host_kernel("StringLower")
def lower(x: Tensor, *, encoding: str) -> Tensor:
    if _is_utf8(encoding):
        return string_arrays.each(lambda item: item.decode(errors="replace").lower().encode(), x)
    return string_arrays.each(bytes.lower, x)


@host_kernel("StringUpper")
def upper(x: Tensor, *, encoding: str) -> Tensor:
    if _is_utf8(encoding):
        return string_arrays.each(lambda item: item.decode(errors="replace").upper().encode(), x)
    return string_arrays.each(bytes.upper, x)


def _is_utf8(encoding: str) -> bool:
    require(encoding in ("", "utf-8"), f"the encoding is {encoding!r}; use 'utf-8', or '' for ASCII")
    return bool(encoding)


@host_kernel("StringToNumber")
def to_number(x: Tensor, *, out_type: DType) -> Tensor:
    return numerals.parse(x.ravel().tolist(), out_type, "string {}".format).reshape(x.shape)


@host_kernel("Substr")
def substr(x: Tensor, positions: Tensor, lengths: Tensor, *, unit: str) -> Tensor:
    if positions.shape != lengths.shape:
        shapes = f"{describe_shape(positions.shape)} and {describe_shape(lengths.shape)}"
        raise invalid(f"pos and len have the shapes {shapes}; give them the same one")

    def piece(item: bytes, position: int, size: int) -> bytes:
        characters = _UTF8_CHARACTER.findall(item) if unit == "UTF8_CHAR" else None
        total = len(item if characters is None else characters)
        if abs(position) > total:
            raise invalid(f"pos {position} is outside {string_arrays.show(item)}, whose length is {total}")
        start = position + total if position < 0 else position
        # A negative length means all the remaining bytes, but none of the remaining characters.
        if characters is None:
            return item[start : start + size if size >= 0 else None]
        return b"".join(characters[start : start + max(size, 0)])

    arrays = np.broadcast_arrays(x, positions, lengths)
    return strings(list(map(piece, *(array.ravel().tolist() for array in arrays))), arrays[0].shape)


@host_kernel("StringJoin")
def join(inputs: list[Tensor], *, separator: str) -> Tensor:
    shapes = {x.shape for x in inputs if x.ndim}
    if len(shapes) > 1:
        found = ", ".join(map(describe_shape, sorted(shapes)))
        raise invalid(f"the inputs have the shapes {found}; all but the scalars must have the same one")
    if not inputs:
        return strings([b""], ())
    shape = shapes.pop() if shapes else ()
    columns = [x.ravel().tolist() if x.ndim else [x.item()] * math.prod(shape) for x in inputs]
    return strings(list(map(as_bytes(separator).join, zip(*columns))), shape)


@host_kernel("ReduceJoin")
def reduce_join(x: Tensor, axes: Tensor, *, keep_dims: bool, separator: str) -> Tensor:
    reduced = []
    for axis in axes.ravel().tolist():
        if not -x.ndim <= axis < x.ndim:
            raise Error(StatusCode.OUT_OF_RANGE, f"axis {axis} is not one of the input's {x.ndim}")
        require(axis % x.ndim not in reduced, f"axis {axis} is listed twice; list each once")
        reduced.append(axis % x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    # Axes are joined in the order listed, so the first one varies fastest.
    joined = string_arrays.each(
        as_bytes(separator).join, _rows(x.transpose(kept + reduced[::-1]), len(reduced))
    )
    return np.expand_dims(joined, reduced) if keep_dims else joined


def _rows(x: Tensor, rank: int) -> Tensor:
    """Returns an array of lists, each holding what the last `rank` axes held."""
    outer, inner = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    rows = x.reshape(math.prod(outer), math.prod(inner)).tolist()
    return np.fromiter(rows, object, len(rows)).reshape(outer)


@host_kernel("UnsortedSegmentJoin")
def segment_join(x: Tensor, ids: Tensor, num_segments: Tensor, *, separator: str) -> Tensor:
    count = string_arrays.scalar(num_segments, "num_segments")
    require(count >= 0, f"num_segments is {count}; it cannot be negative")
    require(ids.ndim > 0, "segment_ids is a scalar; it must have at least one dimension")
    if ids.ndim > x.ndim:
        raise Error(StatusCode.OUT_OF_RANGE, f"segment_ids has rank {ids.ndim}, above the input's {x.ndim}")
    if x.shape[: ids.ndim] != ids.shape:
        shapes = (
            f"{describe_shape(x.shape)}, must begin with that of segment_ids, {describe_shape(ids.shape)}"
        )
        raise invalid(f"the shape of the input, {shapes}")
    require_in_range(ids, count, "segment_ids")
    inner = x.shape[ids.ndim :]
    width = math.prod(inner)
    string_arrays.require_room(64 * count * width, "the segments")
    segments: list[list[bytes]] = [[] for _ in range(count * width)]
    targets = ids.reshape(-1, 1).astype(np.int64) * width + np.arange(width)
    for target, item in zip(targets.ravel().tolist(), x.ravel().tolist()):
        # No separator follows the empty strings that begin a segment.
        if item or segments[target]:
            segments[target].append(item)
    return strings(list(map(as_bytes(separator).join, segments)), (count, *inner))


@host_kernel("StringSplit")
def split_at_any(x: Tensor, delimiter: Tensor, *, skip_empty: bool) -> Sparse:
    delimiters = string_arrays.scalar(delimiter, "delimiter")
    first = delimiters[:1]
    unified = bytes.maketrans(delimiters, first * len(delimiters))

    def split(item: bytes) -> list[bytes]:
        if not delimiters or not item:
            return [item[at : at + 1] for at in range(len(item))]
        pieces = item.translate(unified).split(first)
        return [piece for piece in pieces if piece] if skip_empty else pieces

    return _sparse([split(item) for item in string_arrays.with_rank(x, 1, "the input").tolist()])


@host_kernel("StringSplitV2")
def split_at(x: Tensor, sep: Tensor, *, maxsplit: int) -> Sparse:
    separator = string_arrays.scalar(sep, "sep")

    def split(item: bytes) -> list[bytes]:
        if maxsplit == 0:
            return [item]
        pieces = item.split(separator or None, maxsplit)
        # Unlike Python, TensorFlow keeps an empty remainder after the last split at whitespace.
        return [*pieces, b""] if not separator and len(pieces) == maxsplit else pieces

    return _sparse([split(item) for item in string_arrays.with_rank(x, 1, "the input").tolist()])


def _sparse(rows: list[list[bytes]]) -> Sparse:
    indices, shape = string_arrays.sparse_layout(string_arrays.lengths_of(rows))
    return indices, string_arrays.flatten(rows), shape


@host_kernel("StringNGrams")
def ngrams(
    data: Tensor,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Tensor, Tensor]:
    require(all(width > 0 for width in ngram_widths), f"ngram_widths is {ngram_widths}; use positive widths")
    tokens = data.ravel().tolist()
    lengths = string_arrays.row_lengths(splits, len(tokens), "data_splits") if splits.size else splits
    if not tokens or not splits.size:
        return np.full(data.shape, b"", object), np.zeros_like(splits)
    glue, left, right = map(as_bytes, (separator, left_pad, right_pad))
    pads = [width - 1 if pad_width < 0 else min(pad_width, width - 1) for width in ngram_widths]
    token_bytes = max(sum(map(len, tokens)) / len(tokens), len(left), len(right), 1) + len(glue)
    counts = [np.maximum(lengths + 2.0 * pad - width + 1, 0).sum() for width, pad in zip(ngram_widths, pads)]
    used = sum(count * width for count, width in zip(counts, ngram_widths))
    string_arrays.require_room((used + 2 * max(pad_width, 0) * len(lengths)) * token_bytes, "the n-grams")

    def grams_of(row: list[bytes]) -> list[bytes]:
        grams: list[bytes] = []
        for width, pad in zip(ngram_widths, pads):
            padded = [left] * pad + row + [right] * pad
            if (count := len(padded) - width + 1) > 0:
                grams += map(glue.join, zip(*[padded[at : at + count] for at in range(width)]))
        if preserve_short_sequences and row and not grams:
            require(pad_width >= 0, "a short sequence has no width to pad to; give pad_width or ngram_widths")
            return [glue.join([left] * pad_width + row + [right] * pad_width)]
        return grams

    rows = [grams_of(row) for row in string_arrays.cut(tokens, lengths)]
    return string_arrays.flatten(rows), string_arrays.splits_of(string_arrays.lengths_of(rows))
