"""Calls that only read the same variables are on different workers at once."""

import fnmesh
from fnmesh import op
from tests.server.support import FIRST, SECOND, Gate


def test_while_one_call_is_on_the_second_worker_the_next_is_on_the_first(accounts, tmp_path):
    def through_both(a, b, first_gate, second_gate):
        with fnmesh.device(FIRST):
            halfway = op.TestGate(a.read(), first_gate)
        with fnmesh.device(SECOND):
            return op.TestGate(halfway + b.read(), second_gate)

    opened, first, second = (Gate(tmp_path / name) for name in ("opened", "first", "second"))
    opened.open()
    submit = accounts.bind(through_both, b"", b"")
    ahead = submit(opened.path, second.path)
    second.await_arrivals()
    behind = submit(first.path, opened.path)
    first.await_arrivals()
    first.open()
    assert behind.result() == [100] and not ahead.done()
    second.open()
    assert ahead.result() == [100]
