"""Ops that stand for whole functions. A function names its op in the attribute `_implements`.

Its body does the same with TensorFlow's own ops, so it also runs where the op is unknown.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnmesh_graph.ops import internal
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.tf.graph_pb2 import FunctionDef

IMPLEMENTS = "_implements"

# A step of Adagrad on the rows at `indices`, each by the sum of its gradients. If `accum` has just one
# column, it takes the mean of a row's squares. Each shard of a table runs this on its own rows.
ROWWISE_ADAGRAD = internal(
    "_ResourceSparseApplyRowwiseAdagrad",
    'input_arg { name: "var" type: DT_RESOURCE } input_arg { name: "accum" type: DT_RESOURCE } '
    + "".join(f'input_arg {{ name: "{name}" type_attr: "T" }} ' for name in ("lr", "epsilon", "grad"))
    + 'input_arg { name: "indices" type_attr: "Tindices" } attr { name: "T" type: "type" } '
    'attr { name: "Tindices" type: "type" } is_stateful: true',
)


def implemented_by(definition: FunctionDef, types: Sequence[DType]) -> tuple[str, dict[str, Any]] | None:
    """Returns the op that stands for a function with arguments of these types, and its attributes."""
    is_marked = IMPLEMENTS in definition.attr and definition.attr[IMPLEMENTS].s == ROWWISE_ADAGRAD.encode()
    if not is_marked or definition.signature.output_arg or len(types) != 6:
        return None
    real, index = types[-2:]
    fits = tuple(types[:4]) == (RESOURCE, RESOURCE, real, real) and index in (np.int32, np.int64)
    return (ROWWISE_ADAGRAD, {"T": real, "Tindices": index}) if fits and dtypes.is_float(real) else None
