"""WordPiece in linear time, with its vocabulary in a trie.

Where a word leaves the trie, the node's *failure pops* are the pieces that are then certain, and its
*failure link* is the node that stands for the rest. No byte is read twice.
"""

import functools
import re
from collections.abc import Sequence
from typing import TypeAlias

from fnmesh_protos.dtypes import STRING
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text.characters import CHARACTER, ENCODED_WHITESPACE, stands_alone
from fnmesh_worker.kernels.tokenizers import batches
from fnmesh_worker.kernels.tokenizers.batches import INT64
from fnmesh_worker.kernels.tokenizers.flat_models import Fields, MalformedError, ModelCache
from fnmesh_worker.kernels.tokenizers.tries import ROOT, Trie

# A piece, its id, and its two offsets.
Token: TypeAlias = tuple[bytes, int, int, int]

_NO_LINK = 0xFFFFFFFF
# The model packs a piece into 31 bits: a flag for a suffix, the id, and one less than the length.
_IS_SUFFIX = 1 << 30
_ID_MASK = (1 << 22) - 1
_LENGTH_BITS = 8
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1

_UP_TO_A_SPACE = re.compile(rb"[^ ]* |[^ ]+")
_BYTE = re.compile(rb".", re.DOTALL)
_CACHED_PARTS = 1 << 13
_LONGEST_CACHED_PART = 32


class _Model:
    def __init__(self, fields: Fields) -> None:
        self.trie = Trie(fields.numbers(0, "I"))
        self._failures = fields.numbers(1, "I", per_item=2)  # for each node, its link and its pops
        self._pops = fields.numbers(2, "i")
        self.suffix_root = fields.number(3, "I")
        self.max_bytes = fields.number(4, "i")
        self.indicator = fields.text(5)
        self.unknown_token, self.unknown_id = fields.text(6), fields.number(7, "i")
        self.indicator_pieces = fields.numbers(8, "i")
        self.after_punctuation = fields.number(9, "I")
        self._splits_words = fields.number(10, "?")
        self.can_detokenize = fields.number(11, "?")
        self.is_suffix = fields.numbers(13, "B")
        self.spaced_entries = [
            entry if is_suffix else b" " + entry for entry, is_suffix in zip(fields.texts(12), self.is_suffix)
        ]
        self._cached_word = functools.lru_cache(_CACHED_PARTS)(self._one_word)
        self._cached_scan = functools.lru_cache(_CACHED_PARTS)(self._scan)

    def failure(self, node: int) -> tuple[Sequence[int], int] | None:
        """Returns a node's failure pops, packed, and its failure link."""
        link, pops = self._failures[2 * node], self._failures[2 * node + 1]
        if (own := self.trie.value(node)) is not None:
            return (own,), link
        if link == _NO_LINK:
            return None
        first = pops >> _LENGTH_BITS
        return [self._pops[at] for at in range(first, first + (pops & _LENGTH_MASK) + 1)], link

    def tokenize(self, text: bytes) -> Sequence[Token]:
        if not self._splits_words:
            return (self._cached_word if len(text) <= _LONGEST_CACHED_PART else self._one_word)(text)
        if not self.indicator:
            return self._scan(text)[0]
        tokens: list[Token] = []
        base = 0
        # Words repeat, so the text is cut after each space, and the parts' tokens are cached.
        for part in _UP_TO_A_SPACE.findall(text):
            found, is_open = (self._cached_scan if len(part) <= _LONGEST_CACHED_PART else self._scan)(part)
            if is_open and base + len(part) < len(text):
                return self._scan(text)[0]  # the vocabulary has an entry with a space in it
            for piece, number, start, end in found:
                tokens.append((piece, number, base + start, base + end))
            base += len(part)
        return tokens

    def _one_word(self, text: bytes) -> list[Token]:
        word = _Word(self, text, 0)
        fits = len(text) <= self.max_bytes and all(map(word.take, _BYTE.findall(text)))
        found = word.finish() if fits or not text else None
        return [word.unknown(len(text))] if found is None else found

    def _scan(self, text: bytes) -> tuple[list[Token], bool]:
        """Returns the tokens of a text, and whether it ends in a word that more text could continue."""
        characters = CHARACTER.findall(text)
        tokens: list[Token] = []
        at = position = settled = 0
        is_open, after_misfit = False, -1
        while at < len(characters):
            word, first = _Word(self, text, position), at
            while at < len(characters) and word.has_room(characters[at]) and word.take(characters[at]):
                at += 1
            position, is_open = word.end, at == len(characters)
            is_at_root = word.node == ROOT
            if is_open or _is_boundary(characters, first, at):
                found = word.finish()
            else:
                # Punctuation that does not fit the trie also parts the next character from its word.
                is_misfit = stands_alone(characters[at])
                rest = [characters[at]] if is_misfit or at == after_misfit else _rest_of_word(characters, at)
                after_misfit = at + 1 if is_misfit else -1
                at, position, found = at + len(rest), position + sum(map(len, rest)), None
            if found is None:
                tokens[settled:] = [word.unknown(position)]
            else:
                tokens += found
            # Without a suffix indicator, a word can end at the root. tensorflow-text then forgets that its
            # pieces are final, and drops them when it next finds an unknown word.
            if found is None or not is_at_root:
                settled = len(tokens)
            if at < len(characters) and characters[at] in ENCODED_WHITESPACE:
                at, position = at + 1, position + len(characters[at])
        return tokens, is_open


def _is_boundary(characters: list[bytes], first: int, at: int) -> bool:
    """Returns whether a word that begins at the character `first` ends before the character `at`."""
    if characters[at] in ENCODED_WHITESPACE:
        return True
    return at > first and (stands_alone(characters[at]) or stands_alone(characters[at - 1]))


def _rest_of_word(characters: list[bytes], start: int) -> list[bytes]:
    end = start + 1
    while end < len(characters) and not _ends_word(characters[end]):
        end += 1
    return characters[start:end]


def _ends_word(character: bytes) -> bool:
    return character in ENCODED_WHITESPACE or stands_alone(character)


class _Word:
    """A word on its way through the trie."""

    def __init__(self, model: _Model, text: bytes, start: int) -> None:
        self._model = model
        self._text = text
        self._start = start
        self.node = ROOT
        self._tokens: list[Token] = []
        self._covered = start  # by the tokens
        self.end = start

    def has_room(self, character: bytes) -> bool:
        return bool(self.end + len(character) - self._start <= self._model.max_bytes)

    def take(self, more: bytes) -> bool:
        """Adds bytes to the word, and returns whether the vocabulary has a piece for them."""
        while (node := self._model.trie.follow(self.node, more)) is None:
            if not self._fall_back():
                return False
        self.node = node
        self.end += len(more)
        return True

    def finish(self) -> list[Token] | None:
        """Returns the word's pieces, or None if they do not cover it."""
        model = self._model
        if self.node == ROOT:
            return self._tokens
        if self.node == model.suffix_root and not self._tokens:  # the word is the suffix indicator itself
            pieces = model.indicator_pieces
            if len(pieces) == 1 and pieces[0] >> _LENGTH_BITS & _ID_MASK == model.unknown_id:
                return None
            self._emit(pieces)
        while self.node not in (model.suffix_root, model.after_punctuation):
            if not self._fall_back():
                return None
        return self._tokens

    def unknown(self, end: int) -> Token:
        return self._model.unknown_token, self._model.unknown_id, self._start, end

    def _fall_back(self) -> bool:
        if (failure := self._model.failure(self.node)) is None:
            return False
        pops, self.node = failure
        self._emit(pops)
        return True

    def _emit(self, packed_pieces: Sequence[int]) -> None:
        model = self._model
        for packed in packed_pieces:
            start, number = self._covered, packed >> _LENGTH_BITS & _ID_MASK
            end = start + (packed & _LENGTH_MASK) + 1
            if start == self._start and packed & _IS_SUFFIX:
                end += len(model.indicator)  # the word itself begins with it
            if end > self.end:  # this also ends a cycle of failure links
                raise MalformedError("its pieces are longer than the text that leads to them")
            piece = model.unknown_token if number == model.unknown_id else self._text[start:end]
            self._tokens.append(
                (model.indicator + piece if start > self._start else piece, number, start, end)
            )
            self._covered = end


_MODELS = ModelCache("FastWordpiece", _Model)


@host_kernel("FastWordpieceTokenizeWithOffsets")
def tokenize(x: Tensor, wp_model: Tensor) -> tuple[Tensor, ...]:
    with _MODELS.open(wp_model) as model:
        texts = batches.texts(x, batches.TOKEN_BYTES + len(model.indicator) + len(model.unknown_token))
        splits, pieces, ids, starts, ends = batches.gather(
            map(model.tokenize, texts), (STRING, INT64, INT64, INT64)
        )
    return pieces, ids, splits, starts, ends


@host_kernel("TFText>FastWordpieceDetokenize")
def detokenize(ids: Tensor, splits: Tensor, wp_model: Tensor) -> Tensor:
    with _MODELS.open(wp_model) as model:
        if not model.can_detokenize:
            raise failed_precondition(
                "the FastWordpiece model has no vocabulary; build it with support_detokenization=True"
            )
    require_in_range(ids, len(model.spaced_entries), "ids")
    rows = batches.rows(ids, splits, "input_row_splits")
    texts = []
    for row, text in zip(rows, batches.join_pieces(rows, model.spaced_entries)):
        # A suffix keeps its indicator when no word comes before it.
        texts.append(model.indicator + text if row and model.is_suffix[row[0]] else text[1:])
    return strings(texts)
