"""Ends the blocking client's calls whose coordinator says nothing long past their deadlines."""

import threading
import time
from collections.abc import Sequence

from fnmesh.transport.session import PendingCall, Session, unanswered

_POLL_SECONDS = 0.2


class Deadlines:
    """It has a thread of its own while any call has a deadline, since a stream's thread may be stuck."""

    def __init__(self, sessions: Sequence[Session]) -> None:
        self._sessions = sessions
        self._lock = threading.Lock()
        self._is_watching = False

    def watch(self) -> None:
        """Notes that a call with a deadline has been added to one of the sessions."""
        with self._lock:
            if not self._is_watching:
                threading.Thread(target=self._keep_time, name="fnmesh-deadlines", daemon=True).start()
                self._is_watching = True

    def _keep_time(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._expire_overdue()
            with self._lock:
                if not self._timed_calls():
                    self._is_watching = False
                    return

    def _expire_overdue(self) -> None:
        for call in filter(PendingCall.is_overdue, self._timed_calls()):
            call.copy_arguments()
            call.on_answer(unanswered())

    def _timed_calls(self) -> list[PendingCall]:
        pending = (call for session in self._sessions for call in session.pending.copy().values())
        return [call for call in pending if call.deadline is not None and not call.is_over()]
