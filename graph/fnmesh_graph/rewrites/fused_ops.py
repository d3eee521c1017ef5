"""Ops that stand for whole functions. A function names its op in the attribute `_implements`.

Its body does the same with TensorFlow's own ops, so it also runs where the op is unknown.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnmesh_graph import signatures
from fnmesh_graph.ops import internal
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tf.graph_pb2 import FunctionDef

IMPLEMENTS = "_implements"


def _row_update(name: str, variables: Sequence[str], settings: Sequence[str]) -> str:
    """Declares an optimizer's step on the rows at `indices`, each by the sum of its gradients.

    Each shard of a table runs it on its own rows.
    """
    return internal(
        name,
        "".join(f'input_arg {{ name: "{arg}" type: DT_RESOURCE }} ' for arg in variables)
        + "".join(f'input_arg {{ name: "{arg}" type_attr: "T" }} ' for arg in (*settings, "grad"))
        + 'input_arg { name: "indices" type_attr: "Tindices" } attr { name: "T" type: "type" } '
        'attr { name: "Tindices" type: "type" } is_stateful: true',
    )


# If `accum` has just one column, it takes the mean of a row's squares.
ROWWISE_ADAGRAD = _row_update("_ResourceSparseApplyRowwiseAdagrad", ["var", "accum"], ["lr", "epsilon"])
# `lr` includes the correction for the moments' bias, and each weight is 1 minus one of Adam's betas.
LAZY_ADAM = _row_update(
    "_ResourceSparseApplyLazyAdam", ["var", "m", "v"], ["lr", "m_weight", "v_weight", "epsilon"]
)
ROW_UPDATES = frozenset({ROWWISE_ADAGRAD, LAZY_ADAM})


def implemented_by(definition: FunctionDef, types: Sequence[DType]) -> tuple[str, dict[str, Any]] | None:
    """Returns the op that stands for a function with arguments of these types, and its attributes."""
    op = definition.attr[IMPLEMENTS].s.decode(errors="replace") if IMPLEMENTS in definition.attr else ""
    if op not in ROW_UPDATES or definition.signature.output_arg or len(types) < 2:
        return None
    real, index = types[-2:]
    attrs = {"T": real, "Tindices": index}
    fits = [*types] == [*signatures.flat_dtypes(signatures.signature(op).input_arg, attrs)]
    return (op, attrs) if fits and dtypes.is_float(real) and index in (np.int32, np.int64) else None
