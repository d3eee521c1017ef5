import unicodedata

import numpy as np

from tests.kernels.oracle import against_tensorflow, case

CLEAN = ["Göödnight", "", "😊仅今年前", "a\x01\x7f\ufeff\ufffd"]
MALFORMED = [b"a\xffb\xe2\x82c", b"\xed\xa0\x80\xf4\x90\x80\x80\xc0\xaf", b"\x01\xf0\x9f"]
ENCODED = [
    ("UTF-16-BE", ["a😊".encode("utf-16-be"), b"\0a\xd8\0\0b\xe2"]),
    ("UTF-16-LE", ["\ufeffa😊".encode("utf-16-le")]),
    # TensorFlow carries one string's byte order over to the next, so these stand alone.
    ("UTF-16", ["\ufeffa😊".encode("utf-16-be")]),
    *((name, ["a😊".encode(f"{name}-be")]) for name in ("UTF-16", "UTF-32")),
    ("UTF-32", ["\ufeffab".encode("utf-32-le")]),
    ("UTF-32-BE", ["a😊".encode("utf-32-be"), b"\0\x11\0\0\0"]),
    ("US-ASCII", MALFORMED),
    ("ISO-8859-1", MALFORMED),
    ("shift_jis", ["こんにちはa".encode("shift_jis")]),
    ("nothing", CLEAN),
    ("base64", CLEAN),
]
POLICIES = [
    {"errors": errors, "replace_control_characters": controls, "replacement_char": 63}
    for errors in ("replace", "ignore", "strict")
    for controls in (False, True)
]
DECODINGS = [
    *((texts, {"input_encoding": "UTF-8", **policy}) for texts in (CLEAN, MALFORMED) for policy in POLICIES),
    *((texts, {"input_encoding": encoding}) for encoding, texts in ENCODED),
    (CLEAN, {"input_encoding": "utf8", "replacement_char": -1}),
]
OUTPUT_ENCODINGS = ("UTF-8", "UTF-16-BE", "UTF-32-BE")
ASSIGNED = [point for point in range(0, 0x1F000, 13) if unicodedata.category(chr(point)) != "Cn"]

CASES = [
    *(
        case(op, texts, **attrs)
        for op in ("UnicodeDecode", "UnicodeDecodeWithOffsets")
        for texts, attrs in DECODINGS
    ),
    case("UnicodeDecode", [CLEAN, CLEAN], input_encoding="UTF-8", Tsplits="int32"),
    *(case("UnicodeTranscode", texts, output_encoding="UTF-8", **attrs) for texts, attrs in DECODINGS),
    *(
        case("UnicodeTranscode", CLEAN, input_encoding="UTF-8", output_encoding=name)
        for name in OUTPUT_ENCODINGS
    ),
    *(
        case("UnicodeEncode", [71, 246, 128522], [0, 2, 2, 3], output_encoding=name)
        for name in OUTPUT_ENCODINGS
    ),
    *(
        case(
            "UnicodeEncode",
            [97, -1, 0xD800, 0xFFFE, 0x110000],
            [0, 5],
            output_encoding="UTF-8",
            errors=errors,
        )
        for errors in ("replace", "ignore", "strict")
    ),
    *(
        case("UnicodeEncode", [97, 98], splits, output_encoding="UTF-8")
        for splits in ([1, 2], [0, 1], [0, 3, 2])
    ),
    case("UnicodeScript", [[1, 31, 38], [-1, 0x110000, 0xD800], [0x378, 0x300, 0xE000]]),
    case("UnicodeScript", np.int32(ASSIGNED)),
]
test_matches_tensorflow = against_tensorflow(CASES)
