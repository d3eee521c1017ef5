import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.linalg import factorizations
from tests.kernels.oracle import against_tensorflow, assert_same, case, normal


def square(*batch, dtype=np.float32):
    return normal(*batch, 4, 4, dtype=dtype)[..., ::-1, :] / 2 + 3 * np.eye(4, dtype=dtype)[[2, 0, 3, 1]]


def positive(*batch, dtype=np.float32):
    """Positive definite by its lower triangle, which is all that should be read."""
    x = square(*batch, dtype=dtype)
    return x @ x.mT.conj() + np.triu(x, 1)


def multiplied_out(outputs):
    """The factors of a complex matrix depend on which measure chooses the pivots."""
    packed, order = outputs
    product = (np.tril(packed, -1) + np.eye(packed.shape[-1])) @ np.triu(packed)
    return [np.take_along_axis(product, np.argsort(order)[..., None], -2)]


def without_phases(outputs):
    """Singular vectors and eigenvectors are unique only up to a factor of magnitude one."""
    values, *vectors = outputs
    return [values, *(abs(x[..., : values.shape[-1]]) if x.ndim else x.shape for x in vectors)]


def with_product(outputs):
    s, u, v = outputs
    count = s.shape[-1]
    product = (u[..., :count] * s[..., None, :]) @ v[..., :count].mT.conj()
    return [*without_phases(outputs), product, u.shape, v.shape]


def by_eigenvalue(outputs):
    values, vectors = outputs
    order = np.argsort(values.round(3))
    vectors = np.take_along_axis(vectors, order[..., None, :], -1)
    return without_phases([np.take_along_axis(values, order, -1), vectors])


COMPLEX = square(2, dtype=np.complex128)
COMPLEX_RHS = normal(2, 4, 3, dtype=np.complex128)
SINGULAR = np.float32([[1, 2], [2, 4]])
INDEFINITE = np.float32([[1, 2], [2, 1]])
NOT_FINITE = np.float32([[np.nan, 1], [1, 2]])
EMPTY = np.zeros((2, 0, 0), np.float32)
COLUMN = np.float32([[1], [3]])
RANK_ONE = {"invalid": "the matrices have rank one, so rounding picks most of the basis"}

CASES = [
    case("Cholesky", positive(2)),
    case("Cholesky", positive(dtype=np.complex128)),
    # For a matrix that is not positive definite, TensorFlow leaves the upper triangle uninitialized.
    case("Cholesky", np.stack([INDEFINITE, INDEFINITE @ INDEFINITE, SINGULAR, NOT_FINITE]), view=np.tril),
    case("CholeskyGrad", positive(2), normal(2, 4, 4)),
    *(
        case(op, x)
        for op in ("Lu", "MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant")
        for x in (square(2), COMPLEX, SINGULAR, EMPTY, normal(3, 1, 1), normal(2, 3))
    ),
    case("MatrixInverse", COMPLEX, adjoint=True),
    case("MatrixInverse", NOT_FINITE),
    case("LogMatrixDeterminant", NOT_FINITE),
    case("MatrixSolve", square(2), normal(2, 4, 3)),
    case("MatrixSolve", COMPLEX, COMPLEX_RHS, adjoint=True),
    case("MatrixSolve", SINGULAR, COLUMN),
    case("MatrixSolve", SINGULAR, COLUMN[:, :0]),
    case("MatrixTriangularSolve", positive(2), normal(3, 1, 4, 2)),
    case("MatrixTriangularSolve", COMPLEX, COMPLEX_RHS, lower=False, adjoint=True),
    case("MatrixTriangularSolve", [[1.0, 0], [1, 0]], COLUMN),
    case("MatrixSolveLs", normal(2, 6, 3), normal(2, 6, 2), 0.5),
    case("MatrixSolveLs", normal(2, 4, 7, dtype=np.complex128), COMPLEX_RHS, 0.5),
    case("MatrixSolveLs", SINGULAR, COLUMN, 5.0, fast=False),
    case("MatrixSolveLs", 0 * SINGULAR, COLUMN, 0.0),
    # With no equations, TensorFlow leaves its output uninitialized.
    case("MatrixSolveLs", SINGULAR[:0], COLUMN[:0], 0.0, view=np.zeros_like),
    case("MatrixSolveLs", INDEFINITE, COLUMN, -1.0),
    case("Qr", normal(2, 5, 3), skip=RANK_ONE),
    case("Qr", COMPLEX_RHS, full_matrices=True),
    case("Qr", normal(2, 4, dtype=np.float16)),
    case("Qr", normal(3, 0), full_matrices=True),
    case("Svd", normal(2, 5, 3), view=with_product, skip=RANK_ONE),
    case("Svd", COMPLEX_RHS, full_matrices=True, view=with_product),
    case("Svd", normal(2, 3, 5), compute_uv=False, view=without_phases),
    case("Svd", NOT_FINITE),
    case("Svd", normal(3, 0), full_matrices=True),
    case("SelfAdjointEigV2", normal(2, 4, 4), view=without_phases),
    case("SelfAdjointEigV2", positive(dtype=np.complex128), view=without_phases),
    case("SelfAdjointEigV2", square(), compute_v=False, view=without_phases),
    case("SelfAdjointEigV2", NOT_FINITE),
    case("Eig", square(2), Tout=tf.complex64, view=by_eigenvalue),
    case("Eig", COMPLEX, Tout=tf.complex128, view=without_phases),
    case("Eig", COMPLEX, Tout=tf.complex128, compute_v=False, view=without_phases),
    case("Eig", NOT_FINITE, Tout=tf.complex64),
    *(case("MatrixSquareRoot", x) for x in (positive(2), COMPLEX, INDEFINITE, SINGULAR)),
    case("MatrixLogarithm", COMPLEX),
]
# NumPy works on all the matrices of such a batch together, or on all the sides that share one.
LARGE_BATCHES = [
    *(
        item
        for dtype in (np.float32, np.complex128)
        for item in (
            case("Cholesky", positive(5, 8, dtype=dtype)),
            case("MatrixInverse", square(40, dtype=dtype)),
            *(
                case("MatrixTriangularSolve", matrix, normal(3, 40, 4, 2, dtype=dtype), **options)
                for matrix in (positive(40, dtype=dtype), positive(3, 1, dtype=dtype))
                for options in ({}, {"lower": False}, {"adjoint": True}, {"lower": False, "adjoint": True})
            ),
        )
    ),
    case("Lu", normal(5, 8, 4, 4)),
    case("Lu", normal(5, 8, 4, 4, dtype=np.complex128), view=multiplied_out),
    case("Cholesky", np.stack([INDEFINITE, INDEFINITE @ INDEFINITE, SINGULAR, NOT_FINITE] * 4), view=np.tril),
    *(
        case(op, np.stack([INDEFINITE] * 20 + [last]))
        for op in ("Lu", "MatrixInverse")
        for last in (SINGULAR, NOT_FINITE, 0 * SINGULAR)
    ),
    case("MatrixTriangularSolve", np.float32([[[1, 0], [1, 0]]] * 20), COLUMN),
    case("MatrixTriangularSolve", positive(1), normal(0, 4, 2)),
]

test_matches_tensorflow = against_tensorflow(CASES)
test_large_batches_match_tensorflow = against_tensorflow(LARGE_BATCHES)

# Old graphs have these, but TensorFlow no longer runs them.
ALSO_TESTED = {"MatrixExponential", "SelfAdjointEig"}


def test_exponential():
    assert_same(factorizations.exponential(COMPLEX), tf.linalg.expm(COMPLEX))


@pytest.mark.parametrize("xp", [np, jnp])
def test_packed_eigh_has_the_values_above_the_vectors(xp):
    packed = factorizations.packed_eigh(xp, xp.asarray(square(2)))
    values, vectors = tf.linalg.eigh(square(2))
    assert_same(packed[:, 0], values)
    assert_same(abs(packed[:, 1:]), abs(vectors))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: factorizations.cholesky(jnp, x), tf.linalg.cholesky),
        (lambda x: factorizations.eigh(jnp, x, compute_v=False)[0], tf.linalg.eigvalsh),
        (lambda x: factorizations.log_determinant(jnp, x)[1], lambda x: tf.linalg.slogdet(x)[1]),
    ],
)
def test_gradients(ours, theirs):
    x = tf.constant(positive(dtype=np.float64))
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.sin(theirs(x)))
    assert_same(jax.grad(lambda x: jnp.sin(ours(x)).sum())(x.numpy()), tape.gradient(loss, x))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_matrix_has_the_same_pivots_alone_and_in_a_large_batch(dtype):
    batch = normal(50, 5, 5, dtype=dtype)
    for matrix, *together in zip(batch, *factorizations.lu(np, batch)):
        for got, alone in zip(together, factorizations.lu(np, matrix)):
            np.testing.assert_allclose(got, alone, rtol=1e-9)
