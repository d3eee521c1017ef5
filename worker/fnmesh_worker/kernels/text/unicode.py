"""Decoding and encoding Unicode text."""

import codecs
import functools
import re
from typing import Any

import numpy as np
import unicodedata2

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import regexes, string_arrays

_MAX_CODE_POINT = 0x10FFFF
_SURROGATES = range(0xD800, 0xE000)

# No valid text holds a surrogate, so one marks each malformed sequence, and counts its bytes.
_MARK_MALFORMED = "fnmesh.mark_malformed"
_MALFORMED = re.compile(r"[\ud800-\udfff]")
_MALFORMED_OR_CONTROL = re.compile(r"[\x00-\x1f\ud800-\udfff]")

# Python's codecs that are not character sets, or in which a character's bytes depend on what came before.
_UNSUPPORTED_CODECS = ("iso2022", "hz", "utf-7", "utf-8-sig", "idna", "punycode", "unicode", "raw")

# Scripts in the order of ICU's codes for them. A dash is a code that no character has.
_SCRIPTS = """
    Common Inherited Arabic Armenian Bengali Bopomofo Cherokee Coptic Cyrillic Deseret Devanagari Ethiopic
    Georgian Gothic Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana Kannada Katakana Khmer Lao Latin
    Malayalam Mongolian Myanmar Ogham Old_Italic Oriya Runic Sinhala Syriac Tamil Telugu Thaana Thai
    Tibetan Canadian_Aboriginal Yi Tagalog Hanunoo Buhid Tagbanwa Braille Cypriot Limbu Linear_B Osmanya
    Shavian Tai_Le Ugaritic - Buginese Glagolitic Kharoshthi Syloti_Nagri New_Tai_Lue Tifinagh Old_Persian
    Balinese Batak - Brahmi Cham - - - - Egyptian_Hieroglyphs - - - Pahawh_Hmong Old_Hungarian - Javanese
    Kayah_Li - - Lepcha Linear_A Mandaic - Meroitic_Hieroglyphs Nko Old_Turkic Old_Permic Phags_Pa
    Phoenician Miao - - - - - - Vai - Cuneiform - - Carian - Tai_Tham Lycian Lydian Ol_Chiki Rejang
    Saurashtra SignWriting Sundanese - Meetei_Mayek Imperial_Aramaic Avestan Chakma - Kaithi Manichaean
    Inscriptional_Pahlavi Psalter_Pahlavi - Inscriptional_Parthian Samaritan Tai_Viet - - Bamum Lisu -
    Old_South_Arabian Bassa_Vah Duployan Elbasan Grantha - - Mende_Kikakui Meroitic_Cursive
    Old_North_Arabian Nabataean Palmyrene Khudawadi Warang_Citi - - Mro Nushu Sharada Sora_Sompeng Takri
    Tangut - Anatolian_Hieroglyphs Khojki Tirhuta Caucasian_Albanian Mahajani Ahom Hatran Modi Multani
    Pau_Cin_Hau Siddham Adlam Bhaiksuki Marchen Newa Osage - - - Masaram_Gondi Soyombo Zanabazar_Square
    Dogra Gunjala_Gondi Makasar Medefaidrin Hanifi_Rohingya Sogdian Old_Sogdian Elymaic
    Nyiakeng_Puachue_Hmong Nandinagari Wancho Chorasmian Dives_Akuru Khitan_Small_Script Yezidi
    Cypro_Minoan Old_Uyghur Tangsa Toto Vithkuqi Kawi Nag_Mundari
"""
_UNKNOWN_SCRIPT = 103
# What Unicode 16 added, which RE2 lacks: the first and the last code point of a range, and its script.
_NEWER_SCRIPTS = (
    (0x0897, 0x0897, 2), (0x1B4E, 0x1B7F, 62), (0x1C89, 0x1C8A, 8), (0x2427, 0x2429, 0), (0x31E4, 0x31E5, 0),
    (0xA7CB, 0xA7DC, 25), (0x105C0, 0x105F3, 206), (0x10D40, 0x10D8F, 201), (0x10EC2, 0x10EFC, 2),
    (0x11380, 0x113E2, 207), (0x116D0, 0x116E3, 28), (0x11BC0, 0x11BF9, 205), (0x11F5A, 0x11F5A, 198),
    (0x13460, 0x143FA, 71), (0x16100, 0x16139, 202), (0x16D40, 0x16D79, 203), (0x18CFF, 0x18CFF, 191),
    (0x1CC00, 0x1CEB3, 0), (0x1E5D0, 0x1E5FF, 204), (0x1F8B2, 0x1FBEF, 0),
)  # fmt: skip


def _mark_malformed(error: Any) -> tuple[str, int]:
    return chr(_SURROGATES.start + error.end - error.start), error.end


codecs.register_error(_MARK_MALFORMED, _mark_malformed)


class _Decoder:
    def __init__(self, encoding: str, errors: str, replacement_char: int, replace_controls: bool) -> None:
        self._codec = _codec(encoding)
        self._strict = errors == "strict"
        self._replacement = _replacement(errors, replacement_char)
        self._unwanted = _MALFORMED_OR_CONTROL if replace_controls else _MALFORMED

    def decode(self, item: bytes, *, controls_are_errors: bool = False) -> str:
        codec, skipped = self._byte_order(item)
        marked = item[skipped:].decode(codec, _MARK_MALFORMED)
        if self._strict and (self._unwanted if controls_are_errors else _MALFORMED).search(marked):
            raise invalid(
                f"{string_arrays.show(item)} is not valid {self._codec}; set errors to 'replace' or 'ignore'"
            )
        return self._unwanted.sub(lambda _: self._replacement, marked)

    def offsets(self, item: bytes) -> list[int]:
        """Returns where the bytes of each character of `decode(item)` begin."""
        codec, skipped = self._byte_order(item)
        starts, start, end = [], 0, skipped
        for character in item[skipped:].decode(codec, _MARK_MALFORMED):
            if self._replacement or not self._unwanted.match(character):
                starts.append(start)
            point = ord(character)
            end += point - _SURROGATES.start if point in _SURROGATES else len(character.encode(codec))
            start = end
        return starts

    def _byte_order(self, item: bytes) -> tuple[str, int]:
        """Returns the codec for one string, and the size of its byte-order mark."""
        if self._codec not in ("utf-16", "utf-32"):
            return self._codec, 0
        for codec in (f"{self._codec}-be", f"{self._codec}-le"):
            if item.startswith(mark := "\ufeff".encode(codec)):
                return codec, len(mark)
        return f"{self._codec}-be", 0


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
        "".encode(name)  # refuses the codecs from bytes to bytes
    except (LookupError, ValueError):
        name = ""
    if not name or name.startswith(_UNSUPPORTED_CODECS):
        raise invalid(f"{encoding!r} is not a supported encoding; use one such as 'UTF-8' or 'UTF-16-BE'")
    return name


def _replacement(errors: str, code_point: int) -> str:
    if not 0 <= code_point <= _MAX_CODE_POINT:
        raise invalid(f"replacement_char is {code_point}; it must be in [0, {_MAX_CODE_POINT}]")
    return "" if errors == "ignore" else chr(code_point)


@host_kernel("UnicodeDecode")
def decode(
    x: Tensor, *, input_encoding: str, errors: str, replacement_char: int, replace_control_characters: bool
) -> tuple[Tensor, Tensor]:
    return _code_points(x, _Decoder(input_encoding, errors, replacement_char, replace_control_characters))


@host_kernel("UnicodeDecodeWithOffsets")
def decode_with_offsets(
    x: Tensor, *, input_encoding: str, errors: str, replacement_char: int, replace_control_characters: bool
) -> tuple[Tensor, Tensor, Tensor]:
    decoder = _Decoder(input_encoding, errors, replacement_char, replace_control_characters)
    return *_code_points(x, decoder), string_arrays.flatten(map(decoder.offsets, x.flat), np.dtype(np.int64))


def _code_points(x: Tensor, decoder: _Decoder) -> tuple[Tensor, Tensor]:
    rows = [decoder.decode(item) for item in x.flat]
    points = np.frombuffer("".join(rows).encode("utf-32-le", "surrogatepass"), "<i4")
    return string_arrays.splits_of(string_arrays.lengths_of(rows)), points


@host_kernel("UnicodeTranscode")
def transcode(
    x: Tensor,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Tensor:
    decoder = _Decoder(input_encoding, errors, replacement_char, replace_control_characters)
    return string_arrays.each(
        lambda item: decoder.decode(item, controls_are_errors=True).encode(output_encoding), x
    )


@host_kernel("UnicodeEncode")
def encode(
    points: Tensor, splits: Tensor, *, errors: str, output_encoding: str, replacement_char: int
) -> Tensor:
    replacement = _replacement(errors, replacement_char)
    lengths = string_arrays.row_lengths(
        splits, len(string_arrays.with_rank(points, 1, "input_values")), "input_splits"
    )
    is_surrogate = (points >= _SURROGATES.start) & (points < _SURROGATES.stop)
    is_valid = (points >= 0) & (points <= _MAX_CODE_POINT) & ~is_surrogate
    if errors == "strict" and not is_valid.all():
        raise invalid(f"{points[is_valid.argmin()]} is not a character; set errors to 'replace' or 'ignore'")
    marked = np.where(is_valid, points, _SURROGATES.start).astype("<i4")
    rows = string_arrays.cut(marked.tobytes().decode("utf-32-le", "surrogatepass"), lengths)
    mark = chr(_SURROGATES.start)
    return strings([row.replace(mark, replacement).encode(output_encoding) for row in rows])


@host_kernel("UnicodeScript")
def script(points: Tensor) -> Tensor:
    distinct, places = np.unique(points, return_inverse=True)
    return np.array([_script(point) for point in distinct.tolist()], np.int32)[places.ravel()].reshape(
        points.shape
    )


@functools.lru_cache(maxsize=1 << 16)
def _script(point: int) -> int:
    if not 0 <= point <= _MAX_CODE_POINT:
        return -1
    if unicodedata2.category(chr(point)) == "Cn":
        return _UNKNOWN_SCRIPT
    for first, last, code in _NEWER_SCRIPTS:
        if first <= point <= last:
            return code
    character = chr(point).encode(errors="surrogatepass")
    return next((code for code, regex in _script_regexes() if regex.match(character)), _UNKNOWN_SCRIPT)


@functools.cache
def _script_regexes() -> list[tuple[int, Any]]:
    """Returns a pattern for each script.

    RE2 carries Unicode's table of scripts, which `unicodedata` lacks.
    """
    names = enumerate(_SCRIPTS.split())
    return [(code, regexes.compiled(rb"\p{%s}" % name.encode())) for code, name in names if name != "-"]
