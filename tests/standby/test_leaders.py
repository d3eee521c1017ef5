"""A client's choice among coordinators, by what each has said of itself."""

import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from fnmesh_protos.transport import leaders

LEADS, LAPSED, STANDS_BY = (
    HealthCheckResponse(status=status).SerializeToString() for status in ("SERVING", "UNKNOWN", "NOT_SERVING")
)


@pytest.mark.parametrize(
    ("reports", "chosen"),
    [
        ([("b", STANDS_BY)], "a"),
        ([("a", LEADS), ("b", STANDS_BY), ("b", LEADS)], "b"),  # the first may be frozen
        ([("b", LEADS), ("a", LEADS), ("a", None)], "b"),  # the first woke, and then stepped down
        ([("a", STANDS_BY), ("b", LAPSED)], "b"),  # the database is away
        ([("b", LEADS), ("a", LAPSED)], "b"),
        ([("b", LEADS), ("b", None)], "b"),
        ([("a", LAPSED), ("b", LAPSED)], "a"),
    ],
)
def test_the_latest_leader_is_chosen(reports, chosen):
    choice = leaders.Choice(["a", "b"])
    for report in reports:
        before = choice.address
        assert choice.report(*report) == (choice.address != before)
    assert choice.address == chosen


def test_only_a_list_is_split():
    assert leaders.split("a:1, [::1]:2,a:1") == ["a:1", "[::1]:2"]
    assert leaders.split("unix:/tmp/a,b") == ["unix:/tmp/a,b"]
