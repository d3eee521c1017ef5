"""BERT's normalization from a model that gives the replacement of each character."""

import functools

import numpy as np

from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.kernels.text.characters import CHARACTER
from fnmesh_worker.kernels.tokenizers import batches
from fnmesh_worker.kernels.tokenizers.flat_models import Fields, MalformedError, ModelCache
from fnmesh_worker.kernels.tokenizers.tries import ROOT, Trie

# The model packs a replacement into 31 bits: this flag, its place in the pool, and its length.
_IS_REPLACED = 1 << 30
_LENGTH_BITS = 6
_CACHED_CHARACTERS = 1 << 14


class _Model:
    def __init__(self, fields: Fields) -> None:
        self._trie = Trie(fields.numbers(1, "I"))
        self._for_nul = fields.number(2, "i")  # the trie cannot hold that byte
        self._pool = fields.text(3)
        self._normalized = functools.lru_cache(_CACHED_CHARACTERS)(self._normalize_character)
        # If each ASCII character becomes one byte, as with BERT's rules, `bytes.translate` can do the work.
        images = [self._normalize_character(bytes([byte])) for byte in range(128)]
        self._ascii = b"".join(images) * 2 if all(len(image) == 1 for image in images) else None

    def normalize(self, text: bytes) -> bytes:
        if self._ascii and text.isascii():
            return text.translate(self._ascii)
        return b"".join(map(self._normalized, CHARACTER.findall(text)))

    def offsets(self, text: bytes) -> list[int]:
        """Returns the place in the text for each byte of the result, and for its end."""
        found: list[int] = []
        for match in CHARACTER.finditer(text):
            image = self._normalized(match[0])
            found += range(*match.span()) if image == match[0] else [match.start()] * len(image)
        return [*found, len(text)]

    def _normalize_character(self, character: bytes) -> bytes:
        if character == b"\0":
            packed = self._for_nul
        else:
            node = self._trie.follow(ROOT, character)
            packed = 0 if node is None else self._trie.value(node) or 0
        if not packed & _IS_REPLACED:
            return character
        start, length = divmod(packed & (_IS_REPLACED - 1), 1 << _LENGTH_BITS)
        if length and start + length > len(self._pool):
            raise MalformedError("a replacement lies outside its pool")
        return self._pool[start : start + length]


_MODELS = ModelCache("FastBertNormalizer", _Model)


@host_kernel("FastBertNormalize")
def normalize(x: Tensor, normalizer_model: Tensor, *, get_offsets: bool) -> tuple[Tensor, Tensor, Tensor]:
    with _MODELS.open(normalizer_model) as model:
        normalized = strings(list(map(model.normalize, batches.texts(x))), x.shape)
        if not get_offsets:
            return normalized, np.zeros(0), np.zeros(1 + x.size)
        offsets = list(map(model.offsets, batches.texts(x)))
    return normalized, string_arrays.flatten(offsets, batches.INT64), batches.row_splits(offsets)
