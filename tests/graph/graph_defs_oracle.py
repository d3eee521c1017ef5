"""Runs cuts of a TensorFlow 1 graph both on the mesh and in a Session."""

import contextlib
import itertools

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.ops import control_flow_util

from fnmesh_graph.graph_defs import Importer
from fnmesh_protos.tf.graph_pb2 import GraphDef

v1 = tf.compat.v1
_serials = itertools.count()


@contextlib.contextmanager
def building(modern=False):
    """A new default graph, with control flow v2 on or off."""
    before = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = modern
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def ours(graph):
    graph_def = graph.as_graph_def() if isinstance(graph, tf.Graph) else graph
    return GraphDef.FromString(graph_def.SerializeToString())


def ref_variable(value, name=None):
    return v1.Variable(value, name=name, use_resource=False)


def session(graph):
    config = config_pb2.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return v1.Session(graph=graph, config=config)


def lowered(graph, outputs):
    """The GraphDef with If, Case and While lowered to Switch and Merge, as converters leave it."""
    with graph.as_default():
        meta_graph = v1.train.export_meta_graph()
    meta_graph.collection_def["train_op"].node_list.value.extend(output.op.name for output in outputs)
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.optimizers.append("function")
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return tf_optimizer.OptimizeGraph(config, meta_graph)


def ops_in(library):
    return [node.op for function in library.function for node in function.node_def]


def assert_same(found, wanted):
    assert len(found) == len(wanted)
    for actual, expected in zip(found, wanted):
        expected = np.asarray(expected, object if isinstance(expected, bytes) else None)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)


class Twins:
    """One graph in both runtimes, each with its own state."""

    def __init__(self, mesh, graph, graph_def=None):
        self._mesh = mesh
        self._session = session(graph)
        name = f"graph_{next(_serials)}"
        self._importer = Importer(ours(graph_def or graph), container=name, prefix=name, clear_devices=True)
        self._functions = {}
        self.library = None

    def function(self, inputs, outputs, targets=()):
        key = tuple(tuple(item.name for item in items) for items in (inputs, outputs, targets))
        if key not in self._functions:
            self.library = self._importer.cut(f"cut_{next(_serials)}", *key)
            self._functions[key] = self._mesh.register(self.library)
        return self._functions[key]

    def check(self, outputs=(), feeds=None, targets=()):
        feeds = {
            tensor: np.asarray(value, tensor.dtype.as_numpy_dtype) for tensor, value in (feeds or {}).items()
        }
        wanted, _ = self._session.run([list(outputs), list(targets)], feeds)
        found = self.function(feeds, outputs, targets)(*feeds.values())
        assert_same(found, wanted)
        return found
