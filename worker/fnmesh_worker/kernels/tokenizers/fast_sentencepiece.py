"""The SentencePiece ops that TensorFlow Lite can run.

They have a model format of their own, and rules for whitespace and for unknown text that differ from the
`sentencepiece` library's, so that library cannot do their work.
"""

import array
import re

import numpy as np

from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.kernels.tokenizers import batches
from fnmesh_worker.kernels.tokenizers.flat_models import Fields, MalformedError, ModelCache
from fnmesh_worker.kernels.tokenizers.tries import Trie
from fnmesh_worker.memory import budget

_SPACE_SYMBOL = "\N{LOWER ONE EIGHTH BLOCK}".encode()
_SPACE = re.compile(rb"[ \t\r\n]")
_SEVERAL_SPACES = re.compile(rb"[ \t\r\n]{2,}")
_UNREACHED = -1


def _check_version(fields: Fields) -> None:
    if fields.number(0, "b"):
        raise MalformedError("its version is unknown")


class _Encoder:
    def __init__(self, fields: Fields) -> None:
        _check_version(fields)
        self.bos, self.eos = fields.number(1, "i"), fields.number(2, "i")
        self._unknown, self._unknown_score = fields.number(3, "i", -1), fields.number(4, "f")
        self._first_id = fields.number(5, "i")
        if (pieces := fields.table(6)) is None:
            raise MalformedError("it has no pieces")
        self._pieces, self._scores = Trie.in_table(pieces), fields.numbers(7, "f")
        self._squeezes_spaces = fields.number(8, "?")
        self._adds_space = fields.number(9, "?")
        self._escapes_spaces = fields.number(10, "?")
        self._replaced = Trie.in_table(fields.table(11))
        self._replacements = fields.text(12)  # each ends in a NUL

    def encode(self, text: bytes) -> list[int]:
        return self._best_path(self._normalized(text)) if text else []

    def _normalized(self, text: bytes) -> bytes:
        text = self._with_replacements(b" " + text if self._adds_space else text)
        if self._squeezes_spaces:
            text = _SEVERAL_SPACES.sub(b" ", text)
            text = text[:-1] if _SPACE.match(text[-1:]) else text
        return _SPACE.sub(_SPACE_SYMBOL, text) if self._escapes_spaces else text

    def _with_replacements(self, text: bytes) -> bytes:
        result, at = bytearray(), 0
        while at < len(text):
            if matches := self._replaced.prefixes(text, at):
                at, start = matches[-1]
                if (end := self._replacements.find(b"\0", start)) < 0:
                    raise MalformedError("a replacement lies outside its pool")
                budget.reserve(batches.TOKEN_BYTES * (end - start))
                result += self._replacements[start:end]
            else:
                result.append(text[at])
                at += 1
        return bytes(result)

    def _best_path(self, text: bytes) -> list[int]:
        """Returns the ids of the pieces whose scores have the greatest sum, by Viterbi's algorithm."""
        size, unknown, scores = len(text) + 1, self._unknown, self._scores
        # For each position: the best score up to there, its last piece, and where that piece starts.
        best, last, starts = [0.0] * size, [-1] * size, [_UNREACHED] * size
        # Ties fall as in tensorflow-text only if each sum is rounded to float32, which storing it here does.
        rounded = array.array("f", [0])
        for at in range(len(text)):
            if at and starts[at] == _UNREACHED:
                continue
            if unknown >= 0:
                rounded[0] = best[at] + self._unknown_score
                if starts[at + 1] == _UNREACHED or best[at + 1] < rounded[0]:
                    start = starts[at] if last[at] == unknown else at  # unknown bytes in a row are one piece
                    best[at + 1], last[at + 1], starts[at + 1] = rounded[0], unknown, start
            for end, piece in self._pieces.prefixes(text, at):
                rounded[0] = best[at] + scores[piece]
                if starts[end] == _UNREACHED or best[end] < rounded[0]:
                    best[end], last[end], starts[end] = rounded[0], piece, at
        ids, at = [], len(text)
        while starts[at] != _UNREACHED:
            ids.append(unknown if last[at] == unknown else last[at] + self._first_id)
            at = starts[at]
        return ids[::-1]


class _Decoder:
    def __init__(self, fields: Fields) -> None:
        _check_version(fields)
        self.first_id = fields.number(1, "i")
        self.pieces = [piece.partition(b"\0")[0] for piece in fields.texts(2)]
        self.drops_space = fields.number(5, "?")


_ENCODERS = ModelCache("FastSentencepiece", _Encoder)
_DECODERS = ModelCache("FastSentencepiece", _Decoder)


@host_kernel("TFText>FastSentencepieceTokenize")
def tokenize(
    sp_model: Tensor,
    x: Tensor,
    nbest_size: Tensor,
    alpha: Tensor,
    add_bos: Tensor,
    add_eos: Tensor,
    reverse: Tensor,
) -> tuple[Tensor, Tensor]:
    """As in tensorflow-text, this op never samples, whatever `nbest_size` and `alpha` are."""
    step = -1 if string_arrays.scalar(reverse, "reverse") else 1
    with _ENCODERS.open(sp_model) as model:
        before = [model.bos] * string_arrays.scalar(add_bos, "add_bos")
        after = [model.eos] * string_arrays.scalar(add_eos, "add_eos")
        rows = [[*before, *model.encode(text), *after][::step] for text in batches.texts(x)]
    return string_arrays.flatten(rows, batches.INT64), batches.row_splits(rows)


@host_kernel("TFText>FastSentencepieceDetokenize")
def detokenize(sp_model: Tensor, ids: Tensor, splits: Tensor) -> Tensor:
    with _DECODERS.open(sp_model) as model:
        places = ids.astype(np.int64) - model.first_id
    require_in_range(places, len(model.pieces), "ids")
    rows = batches.rows(places, splits, "input_splits")
    texts = batches.join_pieces(rows, model.pieces)
    drops = (model.drops_space and row and model.pieces[row[0]].startswith(b" ") for row in rows)
    return strings([text[1:] if drop else text for text, drop in zip(texts, drops)])
