"""Takes strings apart into bytes, into ranges of bytes, or into the bits of their characters."""

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import characters, string_arrays
from fnmesh_worker.kernels.tokenizers import batches

_LONGEST_CHARACTER = 4


@host_kernel("TFText>ByteSplitWithOffsets")
def split_into_bytes(x: Tensor) -> tuple[Tensor, ...]:
    texts = list(batches.texts(x, 1))
    splits = batches.row_splits(texts)
    starts = np.arange(splits[-1]) - np.repeat(splits[:-1], np.diff(splits))
    return np.frombuffer(b"".join(texts), np.uint8), splits, starts, starts + 1


@host_kernel("TFText>ByteSplitByOffsets")
def split_by_offsets(x: Tensor, starts: Tensor, ends: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
    lengths = string_arrays.row_lengths(splits, starts.size, "input_row_splits")
    require(
        starts.size == ends.size and len(lengths) == x.size,
        "each string needs a row of start offsets, and a row of as many end offsets",
    )
    texts, starts, ends = np.repeat(x.ravel(), lengths), starts.ravel(), ends.ravel()
    require(
        (starts >= 0) & (starts <= ends) & (ends <= string_arrays.lengths_of(texts)),
        "a pair of offsets is out of order, or lies outside its string",
    )
    string_arrays.require_room((ends - starts).sum(dtype=np.int64), "the parts")
    return strings(
        [text[start:end] for text, start, end in zip(texts, starts.tolist(), ends.tolist())]
    ), splits


@host_kernel("TFText>Utf8Binarize")
def binarize(x: Tensor, *, word_length: int, bits_per_char: int, replacement_char: int) -> Tensor:
    if min(word_length, bits_per_char) < 0:
        raise invalid(
            f"word_length is {word_length} and bits_per_char {bits_per_char}; neither may be negative"
        )
    string_arrays.require_room(4 * max(x.size * word_length, 1) * max(bits_per_char, 1), "the bits")
    points = np.zeros((x.size, word_length), np.int64)
    for row, text in zip(points, x.flat):
        found = characters.CHARACTER.findall(text[: _LONGEST_CHARACTER * word_length])[:word_length]
        decoded = map(characters.code_point, found)
        row[: len(found)] = [replacement_char if point == characters.INVALID else point for point in decoded]
    bits: Tensor = points[..., None] >> np.arange(bits_per_char).clip(max=31) & 1
    return bits.astype(np.float32).reshape(*x.shape, word_length * bits_per_char)
