import numpy as np
from grpc import StatusCode

from tests.kernels.oracle import against_tensorflow, case, check
from tests.kernels.text.strings_support import code_of, run

INDICES = [[[0, 0], [2, 0], [2, 1]], [[0, 0], [0, 1], [1, 0], [2, 3]]]
VALUES = [["a", "b", "c"], np.int64([7, -1, 2**40, 5])]
SHAPES = [[3, 2], [3, 4]]
SPARSE = (INDICES, VALUES, SHAPES)
NO_SPARSE = ([], [], [])
WORDS = [["d", "e"], ["f", "g"], ["h", ""]]
NUMBERS = np.int64([[1], [-2], [2**40]])
RAGGED = ([["x", "y", "z"], np.int64([4, 5, 6, -7])], [np.int64([0, 2, 2, 3]), np.int64([0, 1, 2, 4])])


def sparse_cross(sparse, dense, dtype, num_buckets=0, hash_key=0xDECAFCAFFE, internal_type="int64"):
    types = {"out_type": dtype, "internal_type": internal_type, "hashed_output": dtype == "int64"}
    return case("SparseCross", *sparse, dense, num_buckets=num_buckets, hash_key=hash_key, **types)


def ragged_cross(ragged, sparse, dense, order, dtype, num_buckets=0):
    types = {"out_values_type": dtype, "out_row_splits_type": "int64", "hashed_output": dtype == "int64"}
    return case(
        "RaggedCross",
        *ragged,
        *sparse,
        dense,
        input_order=order,
        num_buckets=num_buckets,
        hash_key=-3,
        **types,
    )


CASES = [
    *(
        sparse_cross(sparse, dense, dtype)
        for dtype in ("string", "int64")
        for sparse, dense in [(SPARSE, [WORDS, NUMBERS]), (SPARSE, []), (NO_SPARSE, [NUMBERS, WORDS])]
    ),
    sparse_cross(SPARSE, [WORDS], "int64", num_buckets=100, hash_key=-1),
    *(sparse_cross(NO_SPARSE, [WORDS, x], "string", internal_type="string") for x in (WORDS, NUMBERS)),
    sparse_cross(SPARSE, [WORDS[:2]], "string"),
    sparse_cross(NO_SPARSE, [np.empty((2, 0), object)], "string"),
    case("SparseCrossV2", *SPARSE, [WORDS, NUMBERS], "+"),
    *(
        case("SparseCrossHashed", *SPARSE, [WORDS], n, strong, [1, -2])
        for n in (100, 0)
        for strong in (True, False)
    ),
    case("SparseCrossHashed", *NO_SPARSE, [NUMBERS, WORDS], 1000, False, [1, 2]),
    *(ragged_cross(RAGGED, SPARSE, [WORDS, NUMBERS], "RSDRDS", dtype) for dtype in ("string", "int64")),
    ragged_cross(RAGGED, NO_SPARSE, [], "RR", "int64", num_buckets=100),
    ragged_cross(RAGGED, NO_SPARSE, [WORDS[:2]], "RRD", "string"),
    ragged_cross(RAGGED, NO_SPARSE, [], "RD", "string"),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_huge_crosses_are_refused():
    huge = sparse_cross(NO_SPARSE, [np.zeros((1, 1 << 16), np.int64)] * 4, "int64")
    assert code_of(lambda: run(huge)) is StatusCode.RESOURCE_EXHAUSTED


def test_random_crosses_match_tensorflow():
    rng = np.random.default_rng(0)

    def column(rows, longest):
        indices = np.argwhere(np.arange(longest) < rng.integers(longest + 1, size=(rows, 1)))
        return indices, rng.integers(-9, 9, len(indices)), np.int64([rows, longest])

    for _ in range(40):
        rows, longest = rng.integers(1, 6), rng.choice([1, 3])
        sparse = map(list, zip(*(column(rows, longest) for _ in range(rng.integers(1, 4)))))
        dense = [rng.integers(9, size=(rows, 1))] * rng.integers(2)
        assert check(sparse_cross(sparse, dense, rng.choice(["string", "int64"]).item(), 1000))[0]
