import numpy as np

from fnmesh_server import limits
from fnmesh_server.state.outcomes import Outcomes
from fnmesh_server.transactions.operations import Reply


def test_past_the_limit_an_outcome_keeps_only_the_fact_that_it_took_effect():
    outcomes = Outcomes(lambda key: None)
    reply = Reply(b"", [np.broadcast_to(np.uint8(0), limits.MAX_OUTCOME_BYTES // 2)])
    for call_id in "abc":
        outcomes.keep(("space", call_id), reply, wrote=True)
    assert outcomes.find(("space", "a")).code.name == "ALREADY_EXISTS"
    assert outcomes.took_effect(("space", "a"))
    assert outcomes.find(("space", "b")) is reply


def test_outcomes_expire_and_leave_the_journal(monkeypatch):
    dropped = []
    outcomes = Outcomes(dropped.append)
    outcomes.keep(("space", "write"), Reply(b"", []), wrote=True)
    outcomes.keep(("space", "read"), Reply(b"", []), wrote=False)
    outcomes.expire()
    assert len(outcomes) == 2
    monkeypatch.setattr(limits, "OUTCOME_SECONDS", -1)
    outcomes.expire()
    assert (len(outcomes), dropped) == (0, [("space", "write")])
