import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from fnmesh_worker.kernels.registry import BoundKernel
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal

WORDS = [["a", "b\0", ""], ["d", "e", "f"]]


def ints(*values):
    return np.array(values, np.int32)


CASES = [
    case("Reshape", normal(3, 4), [2, -1]),
    case("Reshape", normal(3, 4), [5, -1]),
    case("Reshape", normal(3, 4), [2, -2]),
    case("Reshape", normal(3, 4), [-1, -1]),
    case("Reshape", normal(3, 4), 12),
    case("Reshape", normal(1, 1), ints()),
    case("Reshape", normal(0, 6), [0, 2, -1]),
    case("Reshape", normal(0, 6), [-1, 4]),
    case("Reshape", normal(2, 6), [0, -1]),
    case("Reshape", WORDS, np.array([3, 2])),
    case("ExpandDims", normal(2, 3), -1),
    case("ExpandDims", normal(2, 3), [1]),
    case("ExpandDims", normal(2, 3), 3),
    case("ExpandDims", "word", 0),
    case("Squeeze", normal(1, 3, 1)),
    case("Squeeze", [["word"]]),
    case("Transpose", normal(2, 3, 4), [2, 0, 1]),
    case("Transpose", normal(2, 3, 4), [-1, 0, 1]),
    case("Transpose", normal(2, 3), [0, 0]),
    case("Transpose", normal(2, 3), ints()),
    case("Transpose", normal(), ints()),
    case("Transpose", WORDS, [1, 0]),
    case("ConjugateTranspose", normal(3, 4, dtype=np.complex64), [1, 0]),
    case("ConjugateTranspose", integers(9, 2, 3), [1, 0]),
    case("InvertPermutation", [3, 0, 2, 1]),
    case("InvertPermutation", [0, 0, 2]),
    case("InvertPermutation", [0, 3, 1]),
    case("Fill", [2, 3], 1.5),
    case("Fill", 2, [True]),
    case("Fill", [2, -1], 1),
    case("Fill", [2], "word\0"),
    case("Empty", [2, 3], dtype=tf.float32, init=True),
    case("Empty", [2], dtype=tf.string, init=True),
    case("ZerosLike", normal(2, 3)),
    case("ZerosLike", WORDS),
    case("OnesLike", integers(9, 2, 3)),
    case("OnesLike", [True, False]),
    case("BroadcastTo", normal(3, 1), [2, 3, 4]),
    case("BroadcastTo", normal(3, 1), [3]),
    case("BroadcastTo", normal(1, 3), [3]),
    case("BroadcastTo", normal(3, 1), [3, 0]),
    case("BroadcastTo", "word", [2]),
    case("BroadcastArgs", [2, 1, 3], [4, 1]),
    case("BroadcastArgs", [0, 1], [1, -1]),
    case("BroadcastArgs", [2], [3]),
    case("BroadcastGradientArgs", [2, 1, 3], [4, 1]),
    case("BroadcastGradientArgs", [2, 1, 3], [2, 1, 3]),
    case("BroadcastGradientArgs", [1, 1, 3], [1, 3]),
    case("BroadcastGradientArgs", [1, 1], ints()),
    case("BroadcastGradientArgs", [2], [3]),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_squeeze_takes_only_the_named_axes():
    x = normal(1, 3, 1)

    def squeeze(*axes):
        return BoundKernel("Squeeze", {"T": x.dtype, "squeeze_dims": axes})(np, [x])[0]

    assert_same(squeeze(-1, 2), tf.squeeze(x, [-1, 2]))
    with pytest.raises(Error, match="axis must be in"):
        squeeze(3)
