"""The characters of UTF-8 text that may be invalid, cut and classified as ICU does."""

import functools
import re

import unicodedata2

# A character, or else the longest start of one, or else a single byte.
CHARACTER = re.compile(
    rb"""[\x00-\x7f] | [\xc2-\xdf][\x80-\xbf]
    | (?: \xe0[\xa0-\xbf] | [\xe1-\xec\xee\xef][\x80-\xbf] | \xed[\x80-\x9f] ) [\x80-\xbf]?
    | (?: \xf0[\x90-\xbf] | [\xf1-\xf3][\x80-\xbf] | \xf4[\x80-\x8f] ) [\x80-\xbf]{0,2}
    | [\x80-\xff]""",
    re.VERBOSE,
)
INVALID = -1
# The code points that have Unicode's White_Space property.
WHITESPACE = frozenset({
    *range(0x09, 0x0E), 0x20, 0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F,
    0x3000,
})  # fmt: skip
ENCODED_WHITESPACE = frozenset(chr(point).encode() for point in WHITESPACE)

# ASCII's symbols and the blocks of Chinese characters, as first and last code points.
_TREATED_AS_PUNCTUATION = (
    (0x21, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0x7E), (0x3400, 0x4DBF), (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF), (0x20000, 0x2A6DF), (0x2A700, 0x2CEAF), (0x2F800, 0x2FA1F),
)  # fmt: skip


def code_point(character: bytes) -> int:
    """Returns the code point of a match of `CHARACTER`, or INVALID."""
    try:
        return ord(character.decode())
    except UnicodeDecodeError:
        return INVALID


@functools.lru_cache(maxsize=1 << 14)
def stands_alone(character: bytes) -> bool:
    """Returns whether BERT takes a character for a word of its own."""
    if (point := code_point(character)) == INVALID:
        return False
    is_listed = any(first <= point <= last for first, last in _TREATED_AS_PUNCTUATION)
    return is_listed or unicodedata2.category(chr(point))[0] == "P"
