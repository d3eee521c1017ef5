"""WordPiece with its vocabulary in a lookup table: each piece is the longest that the vocabulary has."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.dtypes import STRING
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.registry import State, host_kernel
from fnmesh_worker.kernels.text.characters import CHARACTER
from fnmesh_worker.kernels.tokenizers import batches
from fnmesh_worker.values.table_state import Cell, CellType, Flavor, Table

_OUT_OF_VOCABULARY = np.int64(-1).tobytes()
# For a word with more characters, it pays to find the longest entry of the vocabulary first.
_LONG_WORD = 256


@dataclass(frozen=True)
class _Splitter:
    vocabulary: Mapping[Cell, Cell]
    suffix_indicator: bytes
    max_bytes: int
    max_characters: int
    unknown_token: bytes | None
    splits_unknown: bool

    def split(self, word: bytes) -> list[tuple[bytes, int, int]]:
        if len(word) > self.max_bytes:
            # tensorflow-text ends this token at its own length, and not at the word's.
            return [(token := self._unknown(word), 0, len(token))]
        if (
            word
            and self.max_characters <= 0
            and self.vocabulary.get(word, _OUT_OF_VOCABULARY) != _OUT_OF_VOCABULARY
        ):
            return [(word, 0, len(word))]
        edges = (
            range(len(word) + 1)
            if word.isascii()
            else [0, *itertools.accumulate(map(len, CHARACTER.findall(word)))]
        )
        reach = self.max_characters if self.max_characters > 0 else len(edges)
        if reach > _LONG_WORD and len(edges) > _LONG_WORD:
            reach = min(reach, self._longest_entry)
        find, pieces, first = self.vocabulary.get, [], 0
        while (start := edges[first]) < len(word):
            prefix = self.suffix_indicator if start else b""
            for last in range(min(first + reach, len(edges) - 1), first, -1):
                piece = prefix + word[start : edges[last]]
                if find(piece, _OUT_OF_VOCABULARY) != _OUT_OF_VOCABULARY:
                    break
            else:
                if not self.splits_unknown:
                    return [(self._unknown(word), 0, len(word))]
                last = first + 1
                piece = prefix + self._unknown(word[start : edges[last]])
            pieces.append((piece, start, edges[last]))
            first = last
        return pieces

    def _unknown(self, text: bytes) -> bytes:
        return text if self.unknown_token is None else self.unknown_token

    @functools.cached_property
    def _longest_entry(self) -> int:
        return max(map(len, self.vocabulary), default=0)


@host_kernel("WordpieceTokenizeWithOffsets")
def tokenize(
    words: Tensor,
    table: State,
    *,
    suffix_indicator: str,
    max_bytes_per_word: int,
    max_chars_per_token: int,
    use_unknown_token: bool,
    unknown_token: str,
    split_unknown_characters: bool,
    output_row_partition_type: str,
) -> tuple[Tensor, ...]:
    wanted = CellType(STRING), CellType(batches.INT64)
    if not isinstance(table, Table) or (table.type.key, table.type.value) != wanted:
        raise invalid("the vocabulary is not a table from string to int64; pass the handle of one that is")
    if table.type.flavor is Flavor.STATIC and not table.size:
        raise invalid("the vocabulary's table is not initialized; run its initializer first")
    splitter = _Splitter(
        table.entries(),
        as_bytes(suffix_indicator),
        max_bytes_per_word,
        max_chars_per_token,
        as_bytes(unknown_token) if use_unknown_token else None,
        split_unknown_characters,
    )
    texts = batches.texts(words, batches.TOKEN_BYTES + len(suffix_indicator) + len(unknown_token))
    splits, pieces, starts, ends = batches.gather(
        map(functools.cache(splitter.split), texts), batches.WITH_OFFSETS
    )
    return pieces, splits if output_row_partition_type == "row_splits" else np.diff(splits), starts, ends
