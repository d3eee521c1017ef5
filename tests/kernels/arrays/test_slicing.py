import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.arrays import slicing
from tests.kernels.oracle import Var, against_tensorflow, assert_same, case, normal

X = normal(4, 5, 6)


def encoded(index):
    """The begin, end and strides, and the masks, that TensorFlow emits for a Python index."""
    parts = index if isinstance(index, tuple) else (index,)
    spans = [slice(part, part + 1) if isinstance(part, int) else part for part in parts]
    vectors = [
        np.array([getattr(span, field, None) or default for span in spans], np.int32)
        for field, default in [("start", 0), ("stop", 0), ("step", 1)]
    ]
    tests = {
        "begin_mask": lambda part: isinstance(part, slice) and part.start is None,
        "end_mask": lambda part: isinstance(part, slice) and part.stop is None,
        "ellipsis_mask": lambda part: part is ...,
        "new_axis_mask": lambda part: part is None,
        "shrink_axis_mask": lambda part: isinstance(part, int),
    }
    return vectors, {name: sum(test(p) << at for at, p in enumerate(parts)) for name, test in tests.items()}


def sliced(op, x, index, *value):
    vectors, masks = encoded(index)
    return case(op, x, *vectors, *value, **masks)


INDICES = [
    np.s_[1:3, -2],
    np.s_[..., None, ::-2],
    np.s_[None, -1, ..., 2:100],
    np.s_[3:-100:-1, 1, 0],
    np.s_[3:1],
    np.s_[0, 1, 2],
]
CASES = [
    case("Slice", X, [1, 0, 2], [2, -1, 3]),
    case("Slice", X, [4, 5, 0], [0, -1, 1]),
    case("Slice", X, [3, 0, 0], [2, 1, 1]),
    case("Slice", X, [-1, 0, 0], [1, 1, 1]),
    case("Slice", X, [0, 0, 0], [-2, 1, 1]),
    case("Slice", ["a", "b", "c"], [1], [-1]),
    *[sliced("StridedSlice", X, index) for index in INDICES],
    sliced("StridedSlice", X, 4),
    sliced("StridedSlice", X, -5),
    sliced("StridedSlice", X, np.s_[0, 0, 0, 0]),
    sliced("StridedSlice", X, np.s_[..., 0, ...]),
    sliced("StridedSlice", normal(), None),
    sliced("StridedSlice", ["a", "b\0"], 1),
    case("StridedSlice", X, [0], [2], [0]),
    case("StridedSlice", X, [1], [0], [-1], shrink_axis_mask=1),
    *[sliced("StridedSliceGrad", X.shape, index, X[index]) for index in INDICES],
    *[sliced("TensorStridedSliceUpdate", X, index, -X[index]) for index in INDICES],
    sliced("TensorStridedSliceUpdate", X, np.s_[1:3], normal(6)),
    sliced("TensorStridedSliceUpdate", ["a", "b"], 1, "c"),
    sliced("ResourceStridedSliceAssign", Var(X), np.s_[1:3, -2], normal(2, 6)),
    sliced("ResourceStridedSliceAssign", Var(X), np.s_[::2], 1.0),
]
test_matches_tensorflow = against_tensorflow(CASES)


def at_traced(position, known, compute):
    """Compiles `compute` for a vector that is `known`, but for the traced position in place of None."""

    def traced(position):
        with checks.tracing(checks.new_entropy()) as trace:
            vector = jnp.stack([position if value is None else value for value in known])
            return compute(checks.PartlyKnown(vector, known)), trace.passed()

    return jax.jit(traced)(position)


@pytest.mark.parametrize("position", [2, -5, 5, -6])
@pytest.mark.parametrize("step", [1, 2])
def test_a_single_position_may_be_traced(position, step):
    (_, end, strides), masks = encoded(np.s_[1:4:step, 0])
    x, value = jnp.asarray(X), jnp.asarray(normal(*X[1:4:step, 0].shape))

    def compute(begin):
        return (
            slicing.strided_slice(jnp, x, begin, end, strides, **masks),
            slicing.strided_slice_update(jnp, x, begin, end, strides, value, **masks),
            slicing.strided_slice_grad(jnp, np.array(X.shape), begin, end, strides, value, **masks),
        )

    (read, updated, grad), passed = at_traced(position, [1, None], compute)
    assert passed == (-5 <= position < 5)
    if passed:
        assert_same(read, X[1:4:step, position])
        for got, want in [(updated, X.copy()), (grad, np.zeros_like(X))]:
            want[1:4:step, position] = value
            assert_same(got, want)


def test_a_slice_of_known_size_may_start_at_a_traced_position():
    def compute(begin):
        return slicing.slice_(jnp, jnp.asarray(X), begin, np.array([2, -1, 1]))

    read, passed = at_traced(2, [None, 1, 0], compute)
    assert passed
    assert_same(read, X[2:4, 1:, :1])
    assert not at_traced(3, [None, 1, 0], compute)[1]
    with pytest.raises(checks.UntraceableError):
        at_traced(1, [0, None, 0], compute)


def test_the_bounds_of_a_range_cannot_be_traced():
    (_, end, strides), masks = encoded(np.s_[1:4])
    with pytest.raises(checks.UntraceableError):
        at_traced(1, [None], lambda begin: slicing.strided_slice(jnp, X, begin, end, strides, **masks))
