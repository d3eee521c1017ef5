"""Unicode normalization and case folding. Bytes that are not UTF-8 pass through unchanged.

tensorflow-text has Unicode 16. `unicodedata2` has that version too, whichever Python runs it.
"""

import functools
import itertools
import re

import unicodedata2

from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.tokenizers import batches

# Each form, with the one that decomposes in the same way and does not compose again.
DECOMPOSED = {"NFC": "NFD", "NFD": "NFD", "NFKC": "NFKD", "NFKD": "NFKD"}
# One character can become 18, of four bytes each, in several copies.
_GROWTH = 64
# The library sorts combining marks in quadratic time, so it must not get a long run of them unsorted.
_LONG_RUN = re.compile(r"[^\x00-\u02ff]{256,}")
# The characters with the property Default_Ignorable_Code_Point, which case folding drops.
_IGNORABLE = re.compile(
    r"[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    r"\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
# The foldings that Unicode 16 added, which `str.casefold` has only from Python 3.14.
_NEWER_FOLDINGS = {
    0x1C89: 0x1C8A, 0xA7CB: 0x0264, 0xA7CC: 0xA7CD, 0xA7DA: 0xA7DB, 0xA7DC: 0x019B,
    **{point: point + 0x20 for point in range(0x10D50, 0x10D66)},
}  # fmt: skip


def decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def normalized(text: str, form: str) -> str:
    presorted = _LONG_RUN.sub(lambda run: _in_canonical_order(run[0], DECOMPOSED[form]), text)
    return str(unicodedata2.normalize(form, presorted))


def _in_canonical_order(text: str, form: str) -> str:
    apart = "".join([unicodedata2.normalize(form, character) for character in text])
    runs = itertools.groupby(apart, lambda character: unicodedata2.combining(character) > 0)
    return "".join(["".join(sorted(run, key=unicodedata2.combining)) for _, run in runs])


@functools.lru_cache(maxsize=1 << 14)
def _folded(character: str) -> str:
    """Returns a character's NFKC_Casefold mapping, which folding and normalizing again leave as it is."""
    before, after = None, character
    while after != before:
        before = after
        folded = unicodedata2.normalize("NFKD", before).casefold().translate(_NEWER_FOLDINGS)
        after = unicodedata2.normalize("NFKC", _IGNORABLE.sub("", folded))
    return after


@host_kernel("CaseFoldUTF8")
def case_fold(x: Tensor) -> Tensor:
    def fold(text: bytes) -> bytes:
        return encoded(normalized("".join(map(_folded, decoded(text))), "NFC"))

    texts = batches.texts(x, _GROWTH)
    return strings([text.lower() if text.isascii() else fold(text) for text in texts], x.shape)


@host_kernel("NormalizeUTF8")
def normalize(x: Tensor, *, normalization_form: str) -> Tensor:
    form, texts = normalization_form.upper(), batches.texts(x, _GROWTH)
    return strings(
        [text if text.isascii() else encoded(normalized(decoded(text), form)) for text in texts], x.shape
    )
