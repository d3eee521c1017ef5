"""Decides how long a call, a load or any other request is sent again after its RPC has failed."""

import time
from typing import Any

from fnmesh.transport import proxies
from fnmesh.transport.connection import Connection
from fnmesh_protos.errors import Error, unavailable

RECONNECT_SECONDS = 60  # for one outage
# From a request's first outage. It is well within the time for which the coordinator keeps outcomes.
RESEND_SECONDS = 300
PAUSE_SECONDS = 0.05
# A proxy's first cut may be due to other calls on the stream, or to a coordinator that has died.
MAX_CUTS = 3


class Retries:
    """The failures of one request."""

    def __init__(self, connection: Connection, patience: float | None = None) -> None:
        """`patience` is how many seconds one outage may last."""
        self._connection = connection
        self._patience = RECONNECT_SECONDS if patience is None else patience
        # When it first failed, and when it last lost an RPC that had reached the coordinator.
        self._first_lost_at = self._lost_at = 0.0
        self._slept_before = _time_asleep()
        self._cuts = 0  # by a proxy, since the last outage

    def final_error(self, failure: Any, was_heard: bool, size: int) -> Error | None:
        """Counts a failure, and returns what to tell the user, or None if the request should be sent again.

        `was_heard` says that the coordinator had begun to answer, and `size` is the request's bytes.
        """
        now = time.monotonic()
        self._first_lost_at = self._first_lost_at or now
        self._lost_at = now if was_heard else self._lost_at or now
        if proxies.is_cut(failure):
            self._cuts += 1
        elif not was_heard:
            self._cuts = 0
        out_of_patience = (
            self._cuts >= MAX_CUTS
            or now - self._lost_at > self._patience
            or now - self._first_lost_at > RESEND_SECONDS
        )
        error = self._connection.final_error(failure, out_of_patience, size)
        if error is None and _time_asleep() - self._slept_before > RESEND_SECONDS:
            return overslept()
        return error


def overslept() -> Error:
    return unavailable(
        f"the connection broke while this client slept, or heard nothing for {RESEND_SECONDS} seconds; "
        "the request may or may not have taken effect, so check that before you repeat it"
    )


def _time_asleep() -> float:
    """Returns a number of seconds that grows only while the machine sleeps.

    A request with no heartbeats may run for long, so its age alone says nothing about that of its outcome.
    """
    return time.time() - time.monotonic()
