import random

import numpy as np

from tests.kernels.oracle import against_tensorflow, case, check

NO_INT, NO_STRING = np.int32([]), np.empty(0, object)

CASES = [
    case("DecodeCSV", ["1,2.5,a", ",,", ' 3 ,"4","x,""y""\n"'], [[9], [0.5], ["none"]]),
    case("DecodeCSV", [["1;NA"], ["NA;2"]], [np.int64(7), np.float64([8])], field_delim=";", na_value="NA"),
    case("DecodeCSV", ['a"]"b'], [NO_STRING, NO_STRING], field_delim="]", use_quote_delim=False),
    *(
        case("DecodeCSV", ['1,"x",3,"', "4,y,"], [[0], [0]], select_cols=at)
        for at in ([0, 2], [2, 0], [0], [0, 9])
    ),
    *(
        case("DecodeCSV", record, [NO_INT, ["b"]])
        for record in (
            "1",
            "1,2,3",
            ",a",
            "x,a",
            '1,a"',
            '1,"a',
            '1,"a"b',
            "1,a\n",
            "\n1,a",
            '"1",',
            '1,""',
            "",
        )
    ),
    case("DecodeCSV", "", [["b"]]),
    case("DecodeCSV", "a,,\n", [["x"], ["y"]]),
    case("DecodeCSV", "1", [[1, 2]]),
    case("DecodeCSV", "1", [[1]], field_delim="ab"),
    case("DecodeCSV", ["7.038531e-26,nan(1)", ",0x1p9999"], [[0.5], [0.5]], tolerance=0),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_random_records_match_tensorflow():
    rng = random.Random(0)
    pieces = ["a", "1", "NA", '"a,b"', '""', '"', "\n", "\r", *",,,,"]
    for _ in range(1000):
        delimiter = rng.choice(",,,,^")
        record = "".join(rng.choices(pieces, k=rng.randrange(7))).replace(",", delimiter)
        selected = rng.choice([[], [], [0], [1], [0, 2]])
        defaults = [["default"]] * (len(selected) or rng.randint(1, 3))
        attrs = {"field_delim": delimiter, "use_quote_delim": rng.random() < 0.8, "select_cols": selected}
        check(case("DecodeCSV", record, defaults, na_value="NA", **attrs))
