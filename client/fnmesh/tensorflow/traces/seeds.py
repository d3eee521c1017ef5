"""Gives the stateful random ops of a trace the sequences that they would have in TensorFlow."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from fnmesh.tensorflow.private_api import tensorflow_internals

# For ops that have seeds of their own, while there is no global one.
_spare_seeds = itertools.count(1)


def has_seeds(concrete: Any) -> bool:
    """Returns whether a trace or one of its callees has a stateful random op with seeds."""
    functions = (concrete.function_def, *concrete.graph.as_graph_def().library.function)
    return any(_is_seeded(node) for function in functions for node in function.node_def)


def _is_seeded(node: Any) -> bool:
    return any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))


def renew(functions: Iterable[Any]) -> None:
    """Gives each seeded op a new op seed, as if it ran eagerly.

    A step that is traced for each batch would otherwise draw the same numbers for all.
    """
    for node in filter(_is_seeded, (node for function in functions for node in function.node_def)):
        seed = tensorflow_internals.next_eager_op_seed()
        node.attr["seed2"].i = next(_spare_seeds) if seed is None else seed


def trace_initializer(compute: Callable[[], Any]) -> Any:
    """Traces an initializer, with the op seed that it would get if it ran eagerly.

    Every trace counts its op seeds from 0, so under a global seed all variables would start alike.
    """

    def reseeded() -> Any:
        tensorflow_internals.use_eager_op_seed()
        return compute()

    concrete = tf.function(compute, autograph=False).get_concrete_function()
    return tf.function(reseeded, autograph=False).get_concrete_function() if has_seeds(concrete) else concrete
