import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, normal
from tests.kernels.sparse.sparse_inputs import sparse

X = sparse(normal(4, 2, 3))
WORDS = [[0, 1], [2, 0]], ["a", "b"], [3, 2]


def rows(*parts):
    return tf.io.serialize_many_sparse(tf.SparseTensor(*parts)).numpy()


def parsed_words(outputs):
    """A TensorProto can hold strings in two ways."""
    return [tf.io.parse_tensor(outputs[0][1], tf.string).numpy()]


CASES = [
    case("SerializeSparse", *X),
    case("SerializeSparse", *WORDS, view=parsed_words),
    case("SerializeManySparse", *X),
    case("DeserializeManySparse", rows(*X), dtype=tf.float32),
    case("DeserializeSparse", rows(*X).reshape(2, 2, 3), dtype=tf.float32),
    case("DeserializeSparse", rows(*WORDS)[0], dtype=tf.string),
    case(
        "DeserializeSparse", np.concatenate([rows(*sparse(normal(2, n))) for n in (5, 3)]), dtype=tf.float32
    ),
    case("DeserializeSparse", rows(*X), dtype=tf.int32),
    case("DeserializeSparse", ["not", "a", "tensor"], dtype=tf.int32),
]
test_matches_tensorflow = against_tensorflow(CASES)
