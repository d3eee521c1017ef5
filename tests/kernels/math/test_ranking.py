import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_worker.kernels.math.ranking import approximate_top_k, top_k
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal

SCORES = np.float32([[1, 3, 3, 2], [4, 3, 2, 1], [1, np.nan, 5, 0], [1, -np.inf, 5, 0], [1, 2, 3, 4]])
TARGETS = [2, 2, 2, 2, 7]
BOUNDS = ["LowerBound", "UpperBound"]

CASES = [
    case("TopKV2", normal(2, 3, 6), 4),
    case("TopKV2", integers(4, 2, 30, dtype=np.uint8), 30),
    case("TopKV2", [-(2**31), 0, 5], np.int64(3), index_type=np.int64),
    case("TopKV2", normal(9, dtype=BFLOAT16), 2, sorted=False, view=lambda outputs: [np.sort(outputs[1])]),
    case("TopKV2", normal(2, 3, 90), 4),
    *(case("TopKV2", integers(30, 3, 90, dtype=dtype), 5) for dtype in (np.uint8, np.float32)),
    case("TopKV2", [0.0, -0.0, 0.0, -0.0], 4),
    *(case("TopKV2", normal(2, 3), k) for k in [0, 4, -1]),
    case("ApproxTopK", normal(3, 9), k=2),
    *(case("NthElement", normal(2, 5), n, reverse=n == 1) for n in [1, 3, 5, -1]),
    case("InTopKV2", SCORES, TARGETS, 1),
    case("InTopKV2", SCORES, [0, 1, 0, 0, -1], 2),
    case("InTopK", SCORES, TARGETS, k=3),
    *(case(op, [[0, 3, 3, 9.0], [1, 2, 3, 4]], [[3, -1, np.nan], [4, 2.5, 9]]) for op in BOUNDS),
    *(case(op, np.zeros((1, 0), np.int32), [[1]], out_type=np.int64) for op in BOUNDS),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, BFLOAT16, np.int8, np.uint16, np.int32, np.uint32], ids=str
)
def test_a_whole_row_is_ranked_as_a_stable_sort_ranks_it(dtype):
    if np.dtype(dtype).kind in "iu":
        rare = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    else:
        rare = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-3, -1e-3], dtype)
    x = np.concatenate([rare[integers(len(rare), 3, 56)], integers(9, 3, 200, low=-9, dtype=dtype)], 1)
    want = np.argsort(-x.astype(np.float64), stable=True)
    whole = np.array(x.shape[1])
    np.testing.assert_array_equal(top_k(np, x, whole)[1], want)
    np.testing.assert_array_equal(jax.jit(lambda x: top_k(jnp, x, whole)[1])(x), want)


def test_smallest_along_another_axis_match_tensorflow_under_xla():
    x, attrs = normal(9, 3, 2), {"k": 3, "reduction_dimension": 0, "is_max_k": False}
    want = tf.function(lambda x: tf.raw_ops.ApproxTopK(input=x, **attrs), jit_compile=True)(x)
    values, indices = approximate_top_k(np, x, **attrs)
    assert_same(values, want.values)
    np.testing.assert_array_equal(indices, want.indices)
