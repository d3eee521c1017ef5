import ml_dtypes
import numpy as np

from fnmesh_graph import signatures
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE
from fnmesh_worker.kernels.registry import KERNELS
from fnmesh_worker.values import rows
from tests.kernels.oracle import Var, against_tensorflow, case, normal, uniform

OPS = [op for op in KERNELS if op.startswith(("ResourceApply", "ResourceSparseApply"))]
SETTINGS = {"lr_power": -0.4, "epsilon": 0.01, "l1": 0.3, "lr": 0.2}
INDICES = [3, 0, 3, 4, 3, 0]


def update(op, shape=(5, 3), dtype=np.float32, indices=INDICES, settings=None, **attrs):
    def value(position, arg):
        if arg.name in ("var", "linear", "m", "mom", "gradient_accumulator"):
            return Var(normal(*shape, dtype=dtype, seed=position))
        if arg.type == DT_RESOURCE:
            low = 0.1 if arg.name == "mg" else 1
            return Var(uniform(*shape, low=low, high=2 * low, dtype=dtype, seed=position))
        if arg.name in ("grad", "delta"):
            return normal(*((len(indices), *shape[1:]) if "Sparse" in op else shape), dtype=dtype, seed=99)
        scalar = (SETTINGS | (settings or {})).get(arg.name, 0.95 - position / 20)
        return {"indices": np.int64(indices), "global_step": 3}.get(arg.name, np.array(scalar, dtype))

    return case(op, *(value(*pair) for pair in enumerate(signatures.signature(op).input_arg)), **attrs)


def flipped_flags(op):
    flags = [
        attr for attr in signatures.signature(op).attr if attr.type == "bool" and attr.name != "use_locking"
    ]
    return {attr.name: not attr.default_value.b for attr in flags}


CASES = [
    *map(update, OPS),
    *(update(op, shape=(5,), dtype=np.float64, **flags) for op in OPS if (flags := flipped_flags(op))),
    update("ResourceApplyFtrl", settings={"lr": -0.2}),
    update("ResourceApplyAdam", dtype=np.float16, use_locking=True),
    update("ResourceApplyAdam", dtype=np.complex64),
    update("ResourceSparseApplyAdagradV2", dtype=ml_dtypes.bfloat16),
    update("ResourceSparseApplyAdagradV2", shape=(9000, 3)),
    *(update("ResourceSparseApplyMomentum", indices=indices) for indices in ([], [5], [-1])),
    *(
        update(op, settings={name: value})
        for op in ("ResourceSparseApplyFtrlV2", "ResourceApplyProximalAdagrad")
        for name, value in [("lr", 0), ("l1", -1), ("l1", 0), ("lr_power", 1)]
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_a_sparse_update_edits_only_its_rows():
    table, grad = np.ones((9000, 4), np.float32), np.ones((3, 4), np.float32)
    apply = KERNELS["ResourceSparseApplyAdagrad"].function
    for state in apply(np, table, table, np.float32(0.1), grad, np.int32([7, 2, 7]), update_slots=True):
        assert isinstance(state, rows.EditedRows)
        assert state.edits_since(table)[0].tolist() == [2, 7]
    assert (table == 1).all()
