import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers
from tests.kernels.sparse.sparse_inputs import backwards, sparse

A, B = integers(5, 2, 3, 4), integers(5, 2, 3, 6)
LETTERS = np.array(list("abcde"))

CASES = [
    *[
        case("DenseToDenseSetOperation", A, B, set_operation=o)
        for o in ["a-b", "b-a", "intersection", "union"]
    ],
    case("DenseToDenseSetOperation", LETTERS[A], LETTERS[B], set_operation="union"),
    case("DenseToDenseSetOperation", A, A, set_operation="a-b"),
    case("DenseToDenseSetOperation", A, B, set_operation="xor"),
    case("DenseToSparseSetOperation", A, *sparse(B), set_operation="intersection"),
    case("DenseToSparseSetOperation", A, *backwards(*sparse(B)), set_operation="union"),
    case("SparseToSparseSetOperation", *sparse(A), *sparse(B), set_operation="a-b"),
    case("SetSize", *sparse(B)),
    case("SetSize", *sparse(LETTERS[A])),
    case("EditDistance", *sparse(A), *sparse(B)),
    case("EditDistance", *sparse(integers(3, 8, 20)), *sparse(integers(3, 9, 15)), normalize=False),
    case("EditDistance", [[0, 0], [1, 0]], ["a", "b"], [4, 1], [[1, 0], [1, 1], [2, 0]], list("bca"), [3, 2]),
]
test_matches_tensorflow = against_tensorflow(CASES)
