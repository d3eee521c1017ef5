import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.sparse.sparse_inputs import backwards, sparse

A, B = sparse(normal(4, 5)), sparse(normal(4, 5, seed=1), seed=1)
CUBE = sparse(normal(3, 4, 5))
COMPLEX = sparse(normal(4, 5, dtype=np.complex64))
EITHER = np.unique(np.concatenate([A[0], B[0]]), axis=0)[1:]
REDUCTIONS = ["SparseReduceSum", "SparseReduceMax", "SparseReduceSumSparse", "SparseReduceMaxSparse"]

CASES = [
    case("SparseAdd", *A, *B, 0.0),
    case("SparseAdd", *A, *B, 1.0),
    case("SparseAdd", *A, *sparse(normal(4, 6)), 0.0),
    case("SparseAddGrad", normal(len(EITHER)), A[0], B[0], EITHER),
    case("SparseSparseMaximum", *A, *B),
    case("SparseSparseMinimum", *A, *B),
    case("SparseTensorDenseAdd", *A, normal(4, 5, seed=2)),
    case("SparseDenseCwiseAdd", *A, normal(5)),
    case("SparseDenseCwiseMul", *CUBE, normal(3, 1, 5)),
    case("SparseDenseCwiseMul", *A, 2.0),
    case("SparseDenseCwiseDiv", *A, normal(4, 1)),
    case("SparseDenseCwiseDiv", *sparse(integers(9, 4, 5, low=-9)), [2, -2, 3, -3, 4]),
    case("SparseTensorDenseMatMul", *A, normal(5, 3)),
    case(
        "SparseTensorDenseMatMul", *COMPLEX, normal(3, 4, dtype=np.complex64), adjoint_a=True, adjoint_b=True
    ),
    case("SparseTensorDenseMatMul", *sparse(normal(4, 5, dtype=np.float16)), normal(5, 1, dtype=np.float16)),
    case("SparseTensorDenseMatMul", [[0, 2]], [1.0], [1, 2], normal(2, 2)),
    *[case(op, *CUBE, [-1, 0]) for op in REDUCTIONS],
    *[case(op, *backwards(*CUBE), 1, keep_dims=True) for op in REDUCTIONS],
    *[case(op, *A, [0, 1]) for op in REDUCTIONS],
    case("SparseReduceSum", *A, np.zeros(0, np.int32)),
    case("SparseReduceSum", *A, [2]),
    case("SparseSoftmax", *CUBE),
    case("SparseSoftmax", *backwards(*A)),
]
test_matches_tensorflow = against_tensorflow(CASES)
