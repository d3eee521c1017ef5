"""Runs functions that fnmesh built in TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context

from fnmesh_protos.errors import Error


def add_to_tensorflow(library):
    context.ensure_initialized()
    for definition in library.function:
        context.context().add_function_def(
            function_pb2.FunctionDef.FromString(definition.SerializeToString())
        )


def call_in_tensorflow(definition, *args):
    inputs = [arg.handle if isinstance(arg, tf.Variable) else tf.constant(arg) for arg in args]
    signature = definition.signature
    results = context.context().call_function(signature.name.encode(), inputs, len(signature.output_arg))
    return [np.asarray(result.numpy(), result.dtype.as_numpy_dtype) for result in results or ()]


def run_in_tensorflow(built, *args):
    add_to_tensorflow(built.library)
    return call_in_tensorflow(built.definition, *args)


def refused(match, code=StatusCode.INVALID_ARGUMENT):
    return pytest.raises(Error, match=match, check=lambda error: error.code == code)
