import ml_dtypes
import numpy as np
from grpc import StatusCode

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.text.strings_support import code_of, run

FLOATS = np.array([1, -1.5, 1e10, 1e-7, 123456789, 0.1, 1 / 3, np.nan, -np.nan, np.inf, -np.inf, -0.0])
with np.errstate(over="ignore"):
    EVERY_FLOAT = [FLOATS.astype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
OTHERS = [
    [-3, 40],
    np.uint8([3]),
    np.uint64([2**64 - 1]),
    [True, False],
    ["abc", "é"],
    np.complex64([1 - 2j]),
]
STYLES = [
    {},
    {"precision": 2},
    {"precision": 0, "fill": "#"},
    {"scientific": True},
    {"shortest": True},
    {"scientific": True, "shortest": True},
    {"width": 5, "precision": 1},
    *({"width": 12, "fill": fill} for fill in ("", "0", "-", "+", " ", "x", "00")),
]

CASES = [
    *(case("AsString", x, **style) for x in [*EVERY_FLOAT[:2], *OTHERS] for style in STYLES),
    *(case("AsString", x) for x in EVERY_FLOAT[2:]),
    case("StringFormat", [normal(2, 3), 7], template="x: %s, n: %s."),
    *(case("StringFormat", [x], summarize=-1) for x in [*EVERY_FLOAT, *OTHERS]),
    *(
        case("StringFormat", [integers(99, *shape)], summarize=summarize)
        for shape in [(), (7,), (6,), (3, 3, 3), (8, 2), (2, 0), (0, 2)]
        for summarize in (0, 1, 3)
    ),
    case("StringFormat", [["a\n\"'é\\", b"\xff\x01\x7f1"], "s"], template="{} {}", placeholder="{}"),
    case("StringFormat", [np.complex64([1, 2])], summarize=1),
    case("StringFormat", [1], template="%s %s"),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_huge_padding_is_refused():
    assert (
        code_of(lambda: run(case("AsString", np.zeros(10_000), width=999_999)))
        is StatusCode.RESOURCE_EXHAUSTED
    )
