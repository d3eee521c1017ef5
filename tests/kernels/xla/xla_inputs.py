"""What the cases of the Xla ops share. TensorFlow compiles each case, so by default only a few are run."""

import os

import tensorflow as tf
from tensorflow.compiler.xla import xla_data_pb2

CRASHES = dict.fromkeys(["scalar", "invalid"], "TensorFlow crashes on a wrong rank, or says UNKNOWN")


def long(*cases):
    return cases if os.environ.get("FNMESH_LONG_TESTS") else ()


def numbers(kind, **fields):
    return getattr(xla_data_pb2, f"{kind}DimensionNumbers")(**fields).SerializeToString()


def scalars(function, *types):
    specs = [tf.TensorSpec([], dtype) for dtype in types or (tf.float32, tf.float32)]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    concrete.add_to_graph()
    return concrete
