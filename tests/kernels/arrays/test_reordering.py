import numpy as np

from tests.kernels.oracle import against_tensorflow, case, normal

CASES = [
    case("ReverseV2", normal(3, 4, 5), [0, -1]),
    case("ReverseV2", normal(3, 4), [1, -1]),
    case("ReverseV2", ["a", "b"], [0]),
    case(
        "Reverse", normal(3, 4), [False, True], skip={"empty": "rejected by accident: ReverseV2 accepts it"}
    ),
    case("ReverseSequence", normal(3, 4, 2), [4, 0, 2], seq_dim=1),
    case("ReverseSequence", normal(4, 2, 3), [1, 3, 2], seq_dim=0, batch_dim=2),
    case("ReverseSequence", normal(2, 3), [4, 0], seq_dim=1),
    case("ReverseSequence", [["a", "b", "c"]], [2], seq_dim=1),
    case("Roll", normal(3, 4), [1, -6], [0, -1]),
    case("Roll", normal(5), [1, 2], [0, 0]),
    case("Roll", normal(2, 3), np.int64(1 << 20), 1),
    case("Roll", ["a", "b", "c"], 1, 0),
    case("DataFormatDimMap", [0, 1, -1, 2]),
    case("DataFormatDimMap", np.int64(4), src_format="NDHWC", dst_format="NCDHW"),
    case("DataFormatVecPermute", [5, 6, 7, 8]),
    case("DataFormatVecPermute", [[1, 2], [3, 4]], src_format="NHWC", dst_format="NCWH"),
    case("DataFormatVecPermute", [5, 6, 7, 8], dst_format="NHWW"),
]
test_matches_tensorflow = against_tensorflow(CASES)
