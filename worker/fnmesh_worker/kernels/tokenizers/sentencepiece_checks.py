"""Checks a SentencePiece model for what the library takes on trust.

The library reads outside its arrays if a model is damaged, and that would end the worker.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fnmesh_protos.errors import Error, invalid

# The time to tokenize grows with this. The pieces of published models have less than half as many bytes.
LONGEST_PIECE = 256
# The library has room for only so many matches at one place in a text.
_MOST_NESTED_RULES = 32
_MOST_NESTED_SYMBOLS = 64
_BLOCK_UNITS = 256


def malformed(cause: str) -> Error:
    return invalid(f"the SentencePiece model is malformed: {cause}; pass the contents of a .model file")


def checked(serialized: bytes) -> bytes:
    """Returns a model that is safe to load, without the samples that the library would run as it loads."""
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(serialized)
    except DecodeError:
        raise malformed("it is not a serialized ModelProto") from None
    symbols, is_unigram = [], model.trainer_spec.model_type == model.trainer_spec.UNIGRAM
    for number, piece in enumerate(model.pieces):
        if not _is_short_text(piece.piece) or not math.isfinite(piece.score):
            raise malformed(f"piece {number} is not up to {LONGEST_PIECE} bytes of UTF-8 with a finite score")
        if "\0" in piece.piece and (is_unigram or piece.type == piece.USER_DEFINED):
            raise malformed(f"piece {number} holds a NUL")  # the library aborts as it builds its trie
        if piece.type == piece.USER_DEFINED:
            symbols.append(piece.piece)
    if _nesting(symbols) > _MOST_NESTED_SYMBOLS:
        raise malformed(f"more than {_MOST_NESTED_SYMBOLS} of its own symbols are prefixes of each other")
    if not _is_short_text(model.trainer_spec.unk_surface):
        raise malformed(f"its text for unknown pieces is not up to {LONGEST_PIECE} bytes of UTF-8")
    for spec in (model.normalizer_spec, model.denormalizer_spec):
        if spec.precompiled_charsmap:
            _check_rules(spec.precompiled_charsmap)
    model.ClearField("self_test_data")
    return bytes(model.SerializeToString())


def _is_short_text(field: str | bytes) -> bool:
    """Protobuf gives a string field as bytes only if it is not UTF-8."""
    return isinstance(field, str) and len(field.encode()) <= LONGEST_PIECE


def _nesting(symbols: Iterable[str]) -> int:
    """Returns the length of the longest chain in which each symbol is a prefix of the next."""
    chain: list[str] = []
    longest = 0
    for symbol in sorted(symbols):
        while chain and not symbol.startswith(chain[-1]):
            chain.pop()
        chain.append(symbol)
        longest = max(longest, len(chain))
    return longest


def _check_rules(rules: bytes) -> None:
    """Checks rules of normalization: a size, a trie as in `tries`, and replacements that end in NULs."""
    size = int.from_bytes(rules[:4], "little")
    replacements = rules[4 + size :]
    if not size or size % (4 * _BLOCK_UNITS) or not replacements.endswith(b"\0"):
        raise malformed("its rules of normalization are cut short")
    if max(map(len, replacements.split(b"\0"))) > LONGEST_PIECE:
        raise malformed(f"a rule of normalization gives more than {LONGEST_PIECE} bytes")
    units = np.frombuffer(rules, "<u4", size // 4, offset=4).astype(np.int64)
    if not _is_sound(units, len(replacements)):
        raise malformed("the trie of its rules of normalization is damaged")


def _is_sound(units: Any, value_limit: int) -> bool:
    """Walks a trie a level at a time, and returns whether every path ends soon and stays in range."""
    places = np.arange(len(units))
    children = places ^ (units >> 10 << ((units & 0x200) >> 6))
    siblings, holds_value, ends_key = places ^ (units & 0xFF), units >> 31 == 1, units >> 8 & 1
    # The nodes of one level, and for each the most keys that end on a path to it.
    nodes, keys = np.array([0]), np.array([0])
    for _ in range(LONGEST_PIECE):
        if children[nodes].max() >= len(units) or keys.max() > _MOST_NESTED_RULES:
            return False
        if (units[children[nodes[ends_key[nodes] == 1]]] & 0x7FFFFFFF >= value_limit).any():
            return False
        reached = np.full(len(units), -1)
        np.maximum.at(reached, children[nodes], keys)
        nodes = np.flatnonzero((reached[siblings] >= 0) & ~holds_value)
        keys = reached[siblings[nodes]] + ends_key[nodes]
        if not len(nodes):
            return True
    return False
