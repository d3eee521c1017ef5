"""Resets a model's metrics in one call. Keras does it before every `train_on_batch`, a variable at a time."""

import functools
from collections.abc import Iterable
from typing import Any

import keras

from fnmesh.handles import requests
from fnmesh.tensorflow.private_api import keras_internals
from fnmesh.tensorflow.variables import deferred_assignments
from fnmesh_graph.building import GraphBuilder
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.tf.graph_pb2 import FunctionDef


def reset_metrics(mesh: Any, model: keras.Model) -> None:
    own_reset = type(model).reset_metrics
    # Other code might read a variable that it has just assigned.
    if own_reset is not keras.Model.reset_metrics or not _are_keras_own(model.metrics):
        own_reset(model)
        return
    assignments: dict[str, Any] = {}
    token = deferred_assignments.set((mesh, assignments))
    try:
        own_reset(model)
    finally:
        deferred_assignments.reset(token)
    if assignments:
        pairs = list(assignments.values())
        function = _assigning(tuple(value.dtype for _, value in pairs))
        request = requests.call_request(mesh.transport, function)
        mesh.transport.call(request, [item for pair in pairs for item in pair], requests.all_results, None)


def _are_keras_own(metrics: Iterable[Any]) -> bool:
    return all(
        keras_internals.is_built_in(metric) and _are_keras_own(getattr(metric, "metrics", ()))
        for metric in metrics
    )


@functools.lru_cache(64)
def _assigning(dtypes: tuple[DType, ...]) -> FunctionDef:
    """Returns a function that takes a variable and its new value for each dtype."""
    graph = GraphBuilder()
    writes = [
        graph.add(
            "AssignVariableOp", [graph.input(f"variable_{i}", RESOURCE), graph.input(f"value_{i}", dtype)]
        )
        for i, dtype in enumerate(dtypes)
    ]
    return graph.function("reset_metrics", [], control_outputs=writes, append_hash=True).definition
