import random

import numpy as np
import pytest

from fnmesh_protos.dtypes import STRING
from fnmesh_worker.values.opaque import from_portable, to_portable
from fnmesh_worker.values.table_state import CellType, Flavor, Table, TableType

INT64 = CellType(np.dtype(np.int64))
CELL_TYPES = [INT64, CellType(STRING), CellType(STRING, (2,)), CellType(np.dtype(np.float32), (3,))]


def cells(cell_type, count):
    numbers = np.arange(count * cell_type.size)
    if cell_type.dtype == STRING:
        return cell_type.cells(np.array([b"\0" * number for number in numbers], object), count)
    return cell_type.cells(numbers.astype(cell_type.dtype), count)


def assert_holds(table, model, keys):
    assert table.entries() == model
    assert table.find(keys) == [model.get(key) for key in keys]
    assert (table.size, table.nbytes) == (len(model), Table.holding(table.type, dict(model)).nbytes)


@pytest.mark.parametrize("seed", range(16))
def test_behaves_like_a_dict_through_commits_aborts_and_replays(seed):
    rng = random.Random(seed)
    table_type = TableType(Flavor.MUTABLE, CELL_TYPES[seed % 4], CELL_TYPES[seed // 4])
    keys, values = cells(table_type.key, 30), [*cells(table_type.value, 5), None, None]
    committed, model = Table.holding(table_type, {}), {}
    replica = from_portable(to_portable(committed))
    for _ in range(20):
        states = [(committed, model)]
        for _ in range(rng.randrange(12)):
            table, before = states[-1] if rng.random() < 0.8 else rng.choice(states)
            edits = {key: rng.choice(values) for key in rng.sample(keys, rng.randrange(9))}
            after = {key: value for key, value in (before | edits).items() if value is not None}
            states.append((table.write(edits), after))
        for table, expected in states:
            assert_holds(table, expected, keys)
        table, expected = states[-1]
        assert_holds(from_portable(to_portable(table)), expected, keys)
        if rng.random() < 0.7:
            replica = Table.edited(replica, *table.edits_since(committed)).commit()
            committed, model = table.prepare().commit(), expected
        assert_holds(committed, model, keys)
        assert_holds(replica, model, keys)


def test_small_writes_stay_small():
    keys = cells(INT64, 10_000)
    committed = table = Table.holding(TableType(Flavor.MUTABLE, INT64, INT64), dict(zip(keys, keys)))
    for key in keys[:1000]:
        table = table.write({key: keys[0]})
    assert len(table._layers) <= 10
    assert [len(part) for part in table.write({keys[-1]: None}).edits_since(committed)] == [1000, 1000, 1]
    assert table.commit().entries() is committed.entries()


def test_a_replaced_table_has_no_edits():
    table_type = TableType(Flavor.MUTABLE, INT64, INT64)
    assert Table.holding(table_type, {}).edits_since(Table.holding(table_type, {})) is None
