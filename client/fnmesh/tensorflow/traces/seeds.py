"""Gives the stateful random ops of a trace the sequences that they would have in TensorFlow."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from fnmesh.tensorflow.private_api import tensorflow_internals


def has_seeds(concrete: Any) -> bool:
    """Returns whether a trace or one of its callees has a stateful random op with seeds."""
    functions = (concrete.function_def, *concrete.graph.as_graph_def().library.function)
    return any(_any_seeded(function.node_def) for function in functions)


def _any_seeded(nodes: Iterable[Any]) -> bool:
    return any(name in node.attr and node.attr[name].i for node in nodes for name in ("seed", "seed2"))


def trace_initializer(compute: Callable[[], Any]) -> Any:
    """Traces an initializer, with the op seed that it would get if it ran eagerly.

    Every trace counts its op seeds from 0, so under a global seed all variables would start alike.
    """

    def reseeded() -> Any:
        tensorflow_internals.use_eager_op_seed()
        return compute()

    concrete = tf.function(compute, autograph=False).get_concrete_function()
    return tf.function(reseeded, autograph=False).get_concrete_function() if has_seeds(concrete) else concrete
