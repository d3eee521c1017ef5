import numpy as np
import pytest
from grpc import StatusCode

from tests.kernels.oracle import against_tensorflow, case
from tests.kernels.text.strings_support import code_of, run

GRID = [["a", "bé", ""], ["", "dd", "e\0"]]
PHRASES = ["  a b  c ", "", "a  ", "one", " ", "x,,y;z,", "é\tü\n"]
TOKENS = ["a", "b", "c", "d", "e", "f"]
NUMBERS = [" 1 ", "+1", "-0", "\t12\n", "007"]
FLOATS = ["0x1A", "-0x1.8p3", "1e400", "1e-400", "inf", "-Infinity", "nan", "1.", ".5", "1" * 40]
NOT_NUMBERS = ["1_0", "1e", "", "1f", "+-1", "- 1", "1\0", "\u0661"]


def ngrams(splits, widths, pad_width=0, preserve=False, tokens=TOKENS):
    pads = {"left_pad": "<", "right_pad": ">", "pad_width": pad_width}
    return case(
        "StringNGrams",
        tokens,
        splits,
        separator="|",
        ngram_widths=widths,
        preserve_short_sequences=preserve,
        **pads,
        skip={"empty": "TensorFlow reads the first split, which is not there"},
    )


CASES = [
    case("StringLength", GRID),
    case("StringLength", ["né😊", b"\x80\x80a", b"\xe2a"], unit="UTF8_CHAR"),
    case("StringStrip", [*PHRASES, b"\x0b\x0c\x1c a\x85\xa0"]),
    *(
        case(op, ["ÀΣ İ ẞ ß ŉ", b"\xffAa", "MiXed"], encoding=encoding)
        for op in ("StringLower", "StringUpper")
        for encoding in ("", "utf-8", "latin-1")
    ),
    *(case("StringToNumber", NUMBERS + FLOATS, out_type=dtype) for dtype in ("float32", "float64")),
    *(case("StringToNumber", NUMBERS, out_type=dtype) for dtype in ("int32", "int64")),
    *(case("StringToNumber", [bad], out_type=dtype) for bad in NOT_NUMBERS for dtype in ("float32", "int32")),
    *(
        case("StringToNumber", [number], out_type=dtype)
        for number in ("-1", "2147483648", "18446744073709551615", "1.5", "0x1")
        for dtype in ("int32", "uint32", "int64", "uint64")
    ),
    case("Substr", ["hello", "wörld"], [1, -2], [3, 5]),
    case("Substr", "thirteen", [1, 5, 7], [3, 2, 1]),
    case("Substr", [["ten", "six"], ["one", "two"]], np.int64([0, 1]), np.int64([2, 1])),
    case("Substr", ["a", "b", "c"], [0, 0], [1, 1]),
    *(
        case("Substr", "aéc", position, size, unit=unit)
        for unit in ("BYTE", "UTF8_CHAR")
        for position, size in [(1, 1), (3, 1), (4, 1), (5, 0), (-3, 2), (-4, 1), (-5, 1), (1, -1), (-1, 5)]
    ),
    case("StringJoin", [GRID, "-", GRID], separator=", "),
    case("StringJoin", ["a", "b"]),
    case("StringJoin", [["a"], ["b", "c"]]),
    case("ReduceJoin", GRID, [1], separator="-"),
    *(case("ReduceJoin", GRID, np.int32(axes)) for axes in ([0, 1], [1, 0], [], -2, [0, 0], 2)),
    case("ReduceJoin", [GRID, GRID], [2, 0], keep_dims=True, separator="+"),
    case("ReduceJoin", np.empty((2, 0), object), 1),
    case("UnsortedSegmentJoin", GRID, [1, 1], 3, separator=":"),
    case("UnsortedSegmentJoin", GRID, [[1, 0, 1], [2, 1, 2]], 3, separator=":"),
    *(case("UnsortedSegmentJoin", ["a", "b"], ids, 2) for ids in ([0, 2], [-1, 0], [0])),
    *(
        case("StringSplit", PHRASES, delimiter, skip_empty=skip_empty)
        for delimiter in (" ", ",; ", "")
        for skip_empty in (True, False)
    ),
    *(
        case("StringSplitV2", PHRASES, sep, maxsplit=maxsplit)
        for sep in ("", " ", ",,")
        for maxsplit in (-1, 0, 1, 2)
    ),
    *(
        ngrams([0, 4, 4, 5, 6], widths, pad_width, preserve)
        for widths in ([2], [1, 3], [5], [])
        for pad_width in (0, 1, -1)
        for preserve in (False, True)
    ),
    ngrams([0, 0], [2], -1, tokens=np.empty(0, object)),
    ngrams([0, 6], [0]),
    *(ngrams(splits, [2]) for splits in ([1, 6], [0, 5], [0, 4, 3, 6])),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("width", [1 << 20, 1 << 40])
def test_huge_ngrams_are_refused(width):
    assert code_of(lambda: run(ngrams([0, 6], [width], -1))) is StatusCode.RESOURCE_EXHAUSTED
