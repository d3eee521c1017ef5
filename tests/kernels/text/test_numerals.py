import random
from decimal import Decimal, localcontext

import numpy as np
import pytest

from tests.kernels.oracle import case, check

DTYPES = ["float32", "float64", "int32", "int64", "uint32", "uint64"]
RARE = [
    *("nan(1)", "-NaN(a_b) ", "nan(", "nan(-)", "0x1p9999", " -0x1p9999", "0x1p-9999", "0x", "0x.8", "0xinf"),
    *("-0", "+0", "1_0", "1\0", "\x0b1\x0c", "\x1c1", "0" * 5000 + "1", "1" * 5000, "1e" + "9" * 20),
    *("7.038531e-26", "3.4028235677973366e38", "16777217", "16777219", "0x1.000001000000000001p0"),
    *(str(sign * 2**bits + step) for sign in (1, -1) for bits in (31, 32, 63, 64) for step in (-1, 0)),
]


def check_texts(texts, dtype):
    return check(case("StringToNumber", texts, out_type=dtype, tolerance=0))[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_rare_forms_match_tensorflow_alone_and_together(dtype):
    assert check_texts([text for text in RARE if check_texts([text], dtype)], dtype)


def test_random_texts_match_tensorflow():
    rng = random.Random(0)
    pieces = [*"0011779+-. e_pf()", "0x", "nan", "inf"]
    for _ in range(1000):
        check_texts(["".join(rng.choices(pieces, k=rng.randint(1, 4)))], rng.choice(DTYPES))


def test_texts_around_a_tie_of_float32_are_rounded_once():
    rng = np.random.default_rng(0)
    lower = (rng.standard_normal(200) * 10.0 ** rng.integers(-30, 30, 200)).astype(np.float32)
    ties = ((lower.astype(np.float64) + np.nextafter(lower, np.float32(np.inf))) / 2).tolist()
    with localcontext(prec=200):
        texts = [str(Decimal(tie) * (1 + Decimal(step) / 10**30)) for tie in ties for step in (-1, 0, 1)]
    assert check_texts(texts, "float32")
    above = [tie.hex().replace("p", "0001p") for tie in ties]
    below = [float(np.nextafter(tie, 0)).hex().replace("p", "ffffp") for tie in ties]
    assert check_texts([*above, *below, *map(float.hex, ties)], "float32")
