import numpy as np
import pytest

from fnmesh_protos.errors import Error
from fnmesh_worker.kernels.state import variables
from fnmesh_worker.values import rows
from fnmesh_worker.values.opaque import MISSING
from fnmesh_worker.values.rows import EditedRows
from tests.kernels.oracle import Var, against_tensorflow, case, integers, normal

x, large = normal(4, 3), normal(3000, 8)
SCATTERS = [f"ResourceScatter{name}" for name in ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max"]]

CASES = [
    case("ReadVariableOp", Var(x), dtype=np.float32),
    case("ReadVariableOp", Var(["a"]), dtype="string"),
    case("ReadVariableOp", Var(x), dtype=np.int32),
    case("AssignVariableOp", Var(x), x + 1),
    case("AssignVariableOp", Var(x), x[0], validate_shape=True),
    case("AssignVariableOp", Var(x), [1]),
    *(case(op, Var(x), y) for op in ["AssignAddVariableOp", "AssignSubVariableOp"] for y in (x * 2, x[0])),
    case("VarIsInitializedOp", Var(x)),
    case("VariableShape", Var(x), out_type=np.int64),
    case("DisableCopyOnRead", Var(x)),
    *(case("ResourceCountUpTo", Var(3), limit=limit, T=np.int32) for limit in (4, 3)),
    *(case("ResourceGather", Var(x), ids, dtype=np.float32) for ids in ([3, 0], 1, [[1], [2]], [4], [-1])),
    case("ResourceGather", Var(x), integers(3, 4, 2), batch_dims=1, dtype=np.float32),
    case("ResourceGather", Var(["a", "b"]), [1, 1], dtype="string"),
    *(case(op, Var(x), [3, 0, 3], normal(3, 3)) for op in SCATTERS),
    *(case(op, Var(x), [[1], [2]], 2.0) for op in SCATTERS),
    *(case(op, Var(x), [4], normal(1, 3)) for op in SCATTERS),
    *(case(op, Var(large), [2999, 7, 2999], normal(3, 8)) for op in SCATTERS),
    *(case(op, Var([-70, 70, 5]), [0, 1, 0], [3, -4, 2]) for op in SCATTERS),
    case("ResourceScatterUpdate", Var(["a", "b"]), [1], ["c"]),
]
ALSO_TESTED = {"DestroyResourceOp"}
test_matches_tensorflow = against_tensorflow(CASES)


def test_destroying_a_missing_variable_fails_only_if_asked_to():
    assert variables.destroy(x, ignore_lookup_error=False) is MISSING
    assert variables.destroy(MISSING, ignore_lookup_error=True) is MISSING
    with pytest.raises(Error, match="does not exist"):
        variables.destroy(MISSING, ignore_lookup_error=False)


def edit(state, *ids, value):
    return rows.assign(np, state, np.array(ids), np.float32(value))


def test_edits_stay_apart_from_the_states_before_them():
    first = edit(large, 5, 9, value=1)
    second = edit(first, 9, 2, value=2)
    assert rows.gather(np, first, np.array([2, 5, 9]))[:, 0].tolist() == [large[2, 0], 1, 1]
    assert rows.gather(np, second, np.array([2, 5, 9]))[:, 0].tolist() == [2, 1, 2]
    np.testing.assert_array_equal(large, normal(3000, 8))


def test_a_commit_writes_in_place_unless_the_array_was_read():
    committed = edit(large, 5, value=1).prepare().commit()
    again = edit(committed, 6, value=2).prepare().commit()
    assert again._base is committed._base
    seen = np.asarray(again)
    last = edit(again, 6, value=3).prepare().commit()
    assert (seen[6, 0], np.asarray(last)[6, 0]) == (2, 3)
    np.testing.assert_array_equal(large, normal(3000, 8))


def test_edits_can_be_replayed_on_the_committed_state():
    changed = edit(edit(large, 5, value=1), 7, value=2)
    np.testing.assert_array_equal(EditedRows.edited(large.copy(), *changed.edits_since(large)), changed)
    assert changed.edits_since(large.copy()) is None
