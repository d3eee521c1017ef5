import numpy as np

from fnmesh_protos.dtypes import BFLOAT16
from tests.kernels.oracle import against_tensorflow, case, integers, normal

z, w = normal(2, 3, 4, dtype=np.complex64), normal(2, 5, 3, dtype=np.complex64)


def einsum(equation, *shapes, dtype=np.float32):
    return case("Einsum", [normal(*shape, dtype=dtype) for shape in shapes], equation=equation)


def batch_product(left, right, adjoint):
    operands = [normal(*shape).mT if adjoint else normal(*shape) for shape in (left, right)]
    return case("BatchMatMulV2", *operands, adj_x=adjoint, adj_y=adjoint)


CASES = [
    case("MatMul", normal(2, 3), normal(3, 4)),
    case("MatMul", z[0], w[0], transpose_a=True, transpose_b=True),
    case("MatMul", np.where(normal(5, 3) > 1, np.nan, normal(5, 3)), normal(5, 64), transpose_a=True),
    case("MatMul", normal(0, 3), normal(0, 64), transpose_a=True),
    case("BatchMatMulV2", z, normal(3, 64, dtype=np.complex64), adj_x=True),
    case("MatMul", integers(9, 2, 3), integers(9, 3, 2)),
    case("MatMul", normal(2, 0), normal(0, 3)),
    case("MatMul", normal(2, 3), normal(2, 3)),
    case("MatMul", normal(3), normal(3)),
    *(case("MatMul", np.ones((1, 4096), dtype), np.ones((4096, 2), dtype)) for dtype in [BFLOAT16, "f2"]),
    case("SparseMatMul", normal(2, 3, dtype=BFLOAT16), normal(4, 3), transpose_b=True, a_is_sparse=True),
    *(case(op, z, w, adj_x=True, adj_y=True) for op in ["BatchMatMul", "BatchMatMulV2"]),
    *(case(op, normal(2, 1, 3, 4), normal(5, 4, 2)) for op in ["BatchMatMul", "BatchMatMulV2"]),
    case("BatchMatMulV2", normal(2, 3, 4), normal(3, 4, 2)),
    case("BatchMatMulV2", normal(2, 1, 3, 5), normal(3, 2, 5), adj_y=True),  # too large to be unrolled
    *(
        case(
            op,
            normal(2, 3, 3),
            normal(2, 3, 3, seed=1),
            adj_x=adj_x,
            adj_y=not adj_x,
            **({"Tout": np.float32} if op[-1] == "3" else {}),
        )
        for op in ["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"]
        for adj_x in [False, True]
    ),
    # These are batches of vectors: with one matrix for all, with a vector for each, and in other shapes.
    *(
        batch_product(x, y, adjoint)
        for x, y in [
            ((4, 3), (2, 5, 3, 1)),
            ((4, 3), (0, 3, 1)),
            ((4, 0), (2, 0, 1)),
            ((4, 3), (2, 2, 1)),
            ((2, 5, 1, 3), (2, 5, 3, 1)),
            ((2, 1, 1, 3), (1, 5, 3, 1)),
            ((2, 1, 0), (2, 0, 1)),
            ((2, 1, 1), (2, 3, 1)),
            ((2, 1, 3), (4, 3, 1)),
            ((2, 1, 3, 1), (5, 1, 4)),
            ((2, 3, 1), (4, 1, 3)),
        ]
        for adjoint in (False, True)
    ),
    einsum("...i,...i->...", (2, 5, 3), (2, 5, 3), dtype=np.float64),
    einsum("...i,...i->...", (2, 1, 3), (5, 3)),
    einsum("btd,bt->btd", (2, 3, 4), (2, 3)),
    einsum("bij,bji->b", (2, 3, 4), (2, 4, 3)),
    case("BatchMatMulV3", np.full((2, 2, 3), 100, np.int8), np.full((3, 2), -99, np.int8), Tout=np.int32),
    *(
        case(
            "BatchMatMulV3",
            integers(128, *left, low=-128, dtype=np.int8).astype(a),
            integers(128, *right, low=-128, dtype=np.int8, seed=1).astype(b),
            adj_x=adjoint,
            adj_y=adjoint,
            Tout=np.int32,
        )
        for a, b, left, right, adjoint in [
            (np.int8, np.int8, (2, 5, 300), (300, 40), False),
            (np.uint8, np.int8, (2, 1, 70, 3), (3, 4, 70), True),
            (np.int8, np.uint8, (3, 70), (2, 70, 4), False),
            (np.int8, np.int8, (2, 3, 0), (0, 4), False),
            (np.int8, np.int8, (0, 3, 2), (2, 4), False),
            (np.int8, np.int8, (2, 3), (4, 2), False),
        ]
    ),
    einsum("ij,jk->ik", (2, 3), (3, 4)),
    einsum("ij,jk->ik", (2, 1), (3, 4)),
    einsum("abc,cde->abde", (4, 16, 16), (16, 4, 8)),
    einsum("...ij,...jk->...ki", (2, 1, 3, 4), (5, 4, 2), dtype=BFLOAT16),
    einsum("a...b,b->...a", (2, 3), (3,), dtype=np.complex64),
    einsum(",i->i", (), (3,)),
    einsum("ii->", (3, 3)),
    einsum("iji->ji", (3, 2, 3)),
    einsum("i->ii", (3,)),
    einsum("...ij->j...iji", (4, 2, 3)),
    einsum("...i->i", (2, 3)),
    einsum("ij", (2, 3)),
    case("Cross", normal(2, 3), normal(2, 3, seed=1)),
    case("Cross", [1, 2, 3], [4, 5, 7]),
    case("Cross", [1, 2], [4, 5]),
]
test_matches_tensorflow = against_tensorflow(CASES)
