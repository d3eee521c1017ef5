"""A save or a snapshot is one moment's state, and writes go on meanwhile."""

import numpy as np

from fnmesh_worker.values import rows


def test_writes_go_on_during_a_snapshot_and_do_not_show_in_it(mesh):
    table = mesh.variable("table", np.zeros((48 << 10, 1024), np.int8), shards=2)
    bias = mesh.variable("bias", np.int8(1))
    last = table.shape[0] - 1
    table.assign_rows([0, last], 1)
    blocks = mesh.snapshot([table, table, table, bias])  # more than the connection's buffers take
    taken = [next(blocks)]
    for value in (2, 3):
        table.assign_rows([0, last], value, timeout=30)
        bias.assign(value, timeout=30)
    taken += blocks
    assert sum(block.sum() for *_, block in taken) == 3 * 2 * 1024 + 1
    assert (table.read_rows([0, last]) == 3).all()


def test_a_pinned_table_keeps_its_rows_through_random_commits():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(3000, 8))
    state, pins = expected.copy(), []
    for _ in range(60):
        ids = rng.integers(0, 300, rng.integers(1, 100))
        values = rng.normal(size=(len(ids), 8))
        state = rows.assign(np, state, ids, values).prepare().commit()
        expected[ids] = values
        if rng.random() < 0.2:
            pins.append((state.pinned(), expected.copy()))
        if rng.random() < 0.05:
            state.whole()  # the next commit then copies the table
    for pin, then in pins:
        np.testing.assert_array_equal(pin.whole(), then)
        assert pin.nbytes < 2 * 300 * 8 * 8
