"""Maps offsets in normalized text back to the text that it came from.

As in ICU, a text is cut wherever normalization cannot act across the cut. A segment that changes is one
*edit*, and an offset inside an edit maps to the end of its source.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import unicodedata2

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.kernels.tokenizers import batches
from fnmesh_worker.kernels.tokenizers.normalization import DECOMPOSED, decoded, encoded, normalized
from fnmesh_worker.values.opaque import Opaque

# No later character has a canonical decomposition into two, or is a combining mark.
_END_OF_COMPOSITES = 0x20000
# Hangul's vowels and final consonants, whose compositions the data does not list.
_JOINING_JAMO = (*range(0x1161, 0x1176), *range(0x11A8, 0x11C3))
_CACHED_CHARACTERS = 1 << 14


@dataclasses.dataclass(frozen=True, eq=False)
class OffsetMaps(Opaque, kind="offset maps"):
    """A tensor of variants, each of which holds the edits of one string.

    An edit is a row: its start and end in the result, then those in the source. A string's last edit is
    empty, and marks its end.
    """

    edits: tuple[Tensor, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: Sequence[int]) -> "OffsetMaps":
        return OffsetMaps(self.edits, np.empty(self.shape, bool).reshape(shape).shape)

    def parts(self) -> tuple[Any, ...]:
        return np.array(self.shape, np.int64), *self.edits

    @classmethod
    def from_parts(cls, *parts: Any) -> "OffsetMaps":
        return cls(parts[1:], tuple(parts[0].tolist()))


@functools.cache
def _joiners() -> frozenset[str]:
    """Returns the characters that can compose with the one before them."""
    found = set(map(chr, _JOINING_JAMO))
    for character in map(chr, range(_END_OF_COMPOSITES)):
        parts = unicodedata2.decomposition(character).split()
        if len(parts) == 2 and parts[0][0] != "<" and normalized(character, "NFC") == character:
            found.add(chr(int(parts[1], 16)))
    return frozenset(found)


@functools.lru_cache(maxsize=_CACHED_CHARACTERS)
def _has_cut_before(character: str, form: str) -> bool:
    first = normalized(character, DECOMPOSED[form])[0]
    return not unicodedata2.combining(first) and (form == DECOMPOSED[form] or first not in _joiners())


@functools.lru_cache(maxsize=_CACHED_CHARACTERS)
def _has_cut_after(character: str, form: str) -> bool:
    apart = normalized(character, DECOMPOSED[form])
    last_class = unicodedata2.combining(apart[-1])
    if form == DECOMPOSED[form]:
        return bool(last_class <= 1 and not (last_class and unicodedata2.combining(apart[0])))
    whole = normalized(character, form)
    is_attached = all(unicodedata2.combining(part) or part in _joiners() for part in apart)
    if is_attached or (whole != character and last_class > 1):
        return False
    return all(unicodedata2.normalize(form, whole + joiner) == whole + joiner for joiner in _joiners())


def _segments(text: str, form: str) -> Iterator[str]:
    start = 0
    for at in range(1, len(text)):
        # A mark of the lowest class stays in its place, unless an earlier mark may have to pass it.
        is_in_place = (
            form == DECOMPOSED[form] and at - start == 1 and unicodedata2.combining(text[start]) == 1
        )
        if is_in_place or _has_cut_before(text[at], form) or _has_cut_after(text[at - 1], form):
            yield text[start:at]
            start = at
    yield text[start:]


def _with_edits(text: bytes, form: str) -> tuple[bytes, Tensor]:
    if text.isascii():
        return text, np.full((1, 4), len(text))
    result, read, edits = bytearray(), 0, []
    for segment in _segments(decoded(text), form):
        old, new = encoded(segment), encoded(normalized(segment, form))
        if new != old:
            edits.append((len(result), len(result) + len(new), read, read + len(old)))
        result += new
        read += len(old)
    return bytes(result), np.array([*edits, (len(result), len(result), read, read)])


@host_kernel("NormalizeUTF8WithOffsetsMap")
def normalize_with_map(x: Tensor, *, normalization_form: str) -> tuple[Tensor, OffsetMaps]:
    form = normalization_form.upper()
    pairs = [_with_edits(text, form) for text in batches.texts(x)]
    return strings([text for text, _ in pairs], x.shape), OffsetMaps(
        tuple(each for _, each in pairs), x.shape
    )


@host_kernel("FindSourceOffsets")
def find_source_offsets(maps: Opaque, offsets: Tensor, splits: Tensor) -> Tensor:
    if not isinstance(maps, OffsetMaps):
        raise invalid("offsets_map holds no maps of offsets; pass what NormalizeUTF8WithOffsetsMap returns")
    string_arrays.row_lengths(splits, offsets.size, "input_offsets_splits")
    # As in tensorflow-text, an empty row takes no map.
    rows = [row for row in np.split(offsets.ravel(), splits[1:-1]) if row.size]
    if len(rows) != maps.size:
        raise invalid(f"there are {maps.size} maps and {len(rows)} rows that hold offsets; give one for each")
    found = [np.zeros(0, np.int64)]
    for edits, row in zip(maps.edits, rows):
        row = row.clip(0, edits[-1, 1])
        start, _, source_start, source_end = edits[np.searchsorted(edits[:, 1], row)].T
        found.append(np.where(row > start, source_end, source_start - (start - row)))
    return np.concatenate(found).reshape(offsets.shape)
