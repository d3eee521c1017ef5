import numpy as np

from tests.kernels.oracle import against_tensorflow, case, check, normal
from tests.kernels.sparse.sparse_inputs import backwards, sparse

X = INDICES, VALUES, SHAPE = sparse(normal(4, 5, 2))
WORDS = [[2, 1], [0, 3], [2, 0]], ["a", "b", "c"], [4, 4]
SLICED = np.flatnonzero(INDICES[:, 0] >= 2)

CASES = [
    case("SparseToDense", INDICES, SHAPE, VALUES, 9.0),
    case("SparseToDense", INDICES[::-1], SHAPE, VALUES, 9.0),
    case("SparseToDense", [1, 1], [3], [4, 5], 0),
    case("SparseToDense", [2, 1, 1], [3], [4, 5, 6], 0, validate_indices=False),
    case("SparseToDense", [3], [3], [4], 0, validate_indices=False),
    case("SparseToDense", 1, [3], True, False),
    *(case("SparseToDense", [[0, 1], bad], [2, 2], [4, 5], 0) for bad in ([0, 2], [1, -1], [0, 1])),
    case("SparseToDense", np.zeros((0, 2), np.int32), [2, 0], 4, 0),
    case("SparseToDense", [0, 2], [3], "on", "off"),
    case("SparseReorder", *backwards(*X)),
    case("SparseReorder", *WORDS),
    case("SparseReshape", INDICES, SHAPE, [2, -1]),
    case("SparseReshape", INDICES, SHAPE, [3, -1]),
    case("SparseReshape", INDICES, SHAPE, [-1, -1]),
    case("SparseReshape", INDICES[:0], [0, 2, 3], [-1, 6]),
    case("SparseConcat", *map(list, zip(X, sparse(normal(4, 3, 2)))), concat_dim=-2),
    case("SparseConcat", *map(list, zip(X, sparse(normal(4, 3, 2)))), concat_dim=0),
    case("SparseConcat", *map(list, zip(WORDS, WORDS)), concat_dim=0),
    case("SparseSlice", *X, [1, 2, 0], [2, 9, 1]),
    case("SparseSlice", *X, [5, 0, 0], [2, 9, 1]),
    case("SparseSlice", *WORDS, [1, 0], [2, 2]),
    case("SparseSliceGrad", VALUES[SLICED], INDICES, [2, 0, 0], INDICES[SLICED] - [2, 0, 0]),
    case("SparseSplit", -2, *X, num_split=3),
    case("SparseSplit", 2, *X, num_split=3),
    case("SparseSplit", 0, *WORDS, num_split=2),
    case("SparseFillEmptyRows", INDICES, VALUES, [6, 5, 2], 9.0),
    case("SparseFillEmptyRows", *WORDS, "none"),
    case("SparseFillEmptyRows", INDICES, VALUES, [2, 5, 2], 9.0),
    case("SparseFillEmptyRowsGrad", [3, 0, 1], normal(5)),
    case("SparseFillEmptyRowsGrad", [5], normal(5)),
    case("RaggedFillEmptyRows", [0, 0, 3], [1, 2, 3], 5, 9),
    case("RaggedFillEmptyRowsGrad", [0, 1, 4], normal(6)),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_filling_random_rows_matches_tensorflow():
    rng, computed = np.random.default_rng(0), 0
    for _ in range(80):
        count = rng.integers(1, 4)
        # One index in thirty is out of range, and half of the inputs are out of order.
        rows = rng.integers(count, size=rng.integers(8))
        rows = np.where(rng.random(len(rows)) < 1 / 30, rng.choice([-1, count]), rows)
        indices = np.column_stack([np.sort(rows) if rng.random() < 0.5 else rows, np.arange(len(rows))])
        computed += check(case("SparseFillEmptyRows", indices, normal(len(rows)), [count, 8], 9.0))[0]
    assert 50 < computed < 80
