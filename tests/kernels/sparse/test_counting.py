import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.sparse.sparse_inputs import sparse

MATRIX, VECTOR = sparse(integers(6, 3, 8)), sparse(integers(6, 12))
SPLITS, VALUES = [0, 3, 3, 7], [1, 4, 1, 0, 5, 5, 2]
UNWEIGHTED = np.zeros(0, np.float32)
SPARE_WEIGHTS = {"invalid": "the number of weights goes unchecked"}

CASES = [
    case("SparseBincount", *MATRIX, 5, normal(len(MATRIX[1])), skip=SPARE_WEIGHTS),
    case("SparseBincount", *MATRIX, 7, UNWEIGHTED, binary_output=True),
    case("SparseBincount", *VECTOR, 5, UNWEIGHTED),
    case("SparseBincount", *VECTOR, -1, UNWEIGHTED),
    case("RaggedBincount", SPLITS, VALUES, 5, normal(7), skip=SPARE_WEIGHTS),
    case("RaggedBincount", SPLITS, VALUES, 6, UNWEIGHTED, binary_output=True),
    case("RaggedBincount", [0, 1], [-1], 6, UNWEIGHTED),
    case("DenseCountSparseOutput", integers(6, 3, 8), normal(3, 8), binary_output=False),
    case("DenseCountSparseOutput", VALUES, UNWEIGHTED, binary_output=True, minlength=9),
    case("DenseCountSparseOutput", VALUES, UNWEIGHTED, binary_output=False, maxlength=4),
    case("DenseCountSparseOutput", VALUES, UNWEIGHTED, binary_output=False, maxlength=0),
    case("DenseCountSparseOutput", [-1], UNWEIGHTED, binary_output=False),
    case("SparseCountSparseOutput", *MATRIX, normal(len(MATRIX[1])), binary_output=False),
    case("SparseCountSparseOutput", *VECTOR, UNWEIGHTED, binary_output=False, maxlength=9),
    case("RaggedCountSparseOutput", SPLITS, VALUES, normal(7), binary_output=False),
    case("RaggedCountSparseOutput", SPLITS, VALUES, UNWEIGHTED, binary_output=True, maxlength=5),
]
test_matches_tensorflow = against_tensorflow(CASES)
