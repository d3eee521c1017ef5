"""Splits text into the phrases of a vocabulary, each of one or more whole words."""

import random

from fnmesh_protos.dtypes import STRING
from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.tokenizers import batches
from fnmesh_worker.kernels.tokenizers.flat_models import Fields, MalformedError, ModelCache
from fnmesh_worker.kernels.tokenizers.splitters import whitespace_splitter
from fnmesh_worker.kernels.tokenizers.tries import Trie

# With `split_end_punctuation`, each of these is a word of its own.
_ENDINGS = (b"'t", b"'s", b".", b",", b"!", b"?", b"'m", b"'re", b"'ll", b"'d", b"'ve")


class _Model:
    def __init__(self, fields: Fields) -> None:
        self._stop_probability = fields.number(0, "i") / 100
        self._unknown = fields.text(1), fields.number(2, "i")
        self.can_detokenize = fields.number(3, "?")
        if (trie := fields.table(5)) is None:
            raise MalformedError("it has no phrases")
        self._trie = Trie.in_table(trie)
        self._split = whitespace_splitter(fields.text(6))
        self.endings = _ENDINGS if fields.number(7, "?") else ()
        self.phrases = fields.texts(4)
        self.spaced_phrases = [phrase if phrase in self.endings else b" " + phrase for phrase in self.phrases]

    def tokenize(self, text: bytes) -> list[tuple[bytes, int]]:
        text = b" ".join(self._detached(word) for word, _, _ in self._split(text))
        tokens, at = [], 0
        while at < len(text):
            matches = [each for each in self._trie.prefixes(text, at) if text[each[0] : each[0] + 1] in b" "]
            if matches:
                early = (match for match in matches if random.random() < self._stop_probability)
                end, number = next(early, matches[-1])
                tokens.append((text[at:end], number))
            else:
                end = space if (space := text.find(b" ", at)) >= 0 else len(text)
                tokens.append(self._unknown)
            at = end + 1
        return tokens

    def _detached(self, word: bytes) -> bytes:
        ending = next(filter(word.endswith, self.endings), None)
        return word if ending is None else word.removesuffix(ending) + b" " + ending


_MODELS = ModelCache("PhraseTokenizer", _Model)


@host_kernel("PhraseTokenize")
def tokenize(x: Tensor, phrase_model: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with _MODELS.open(phrase_model) as model:
        splits, phrases, ids = batches.gather(map(model.tokenize, batches.texts(x)), (STRING, batches.INT64))
    return phrases, ids, splits


@host_kernel("TFText>PhraseDetokenize")
def detokenize(ids: Tensor, splits: Tensor, phrase_model: Tensor) -> Tensor:
    with _MODELS.open(phrase_model) as model:
        if not model.can_detokenize:
            raise failed_precondition(
                "the PhraseTokenizer model has no vocabulary; build it with support_detokenization=True"
            )
    require_in_range(ids, len(model.phrases), "ids")
    rows = batches.rows(ids, splits, "input_row_splits")
    rests = batches.join_pieces([row[1:] for row in rows], model.spaced_phrases)
    return strings([model.phrases[row[0]] + rest if row else b"" for row, rest in zip(rows, rests)])
