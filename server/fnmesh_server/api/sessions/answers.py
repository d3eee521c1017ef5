"""Keeps errors and the large results of reads, which leave no outcome, until their clients have them.

A call that lost such an answer with its connection would run again: after the later calls of its thread, or
after another copy of it had been reported to have failed.
"""

from collections import OrderedDict
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.staging import Staged
from fnmesh_server import limits
from fnmesh_server.api.sessions.records import AnswerRecords
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.state.outcomes import CallKey, Outcomes, Reply, result_bytes

_TOO_LARGE = (
    "the connection broke before the results arrived, and they were too large to keep. The call had no "
    "effect, and later calls may have changed what it read; call it again if that does not matter"
)


class _Kept(NamedTuple):
    answer: Reply | Error | None  # None once there is no room for it
    kept_at: int  # in ticks
    writes: int  # how many calls had written by then


class KeptAnswers:
    def __init__(self, outcomes: Outcomes, journal: JournalWriter | None) -> None:
        self.records = AnswerRecords(outcomes, journal)
        self._outcomes = outcomes
        self._kept: OrderedDict[CallKey, _Kept] = OrderedDict()
        self._sizes: OrderedDict[CallKey, int] = OrderedDict()  # of the replies that are still kept
        self._bytes = self._ticks = 0

    def keep(self, key: CallKey, answer: Reply | Error) -> None:
        # All the calls that have no id have the same key.
        if not key.call_id or key in self._outcomes or key in self._kept:
            return
        if isinstance(answer, Error):
            self._add(key, rpc.from_failure(rpc.to_failure(answer)))  # its traceback holds the arguments
        # Results are staged only for a call that may run again.
        elif not any(isinstance(result, Staged) for result in answer.results):
            self._keep_reply(key, answer)

    def find(self, key: CallKey) -> Reply | Error | None:
        """Returns what a copy of a call is answered with, or None if it may run."""
        if (kept := self._kept.get(key)) is None:
            return self.records.find_failure(key)
        if kept.answer is None and kept.writes != self._outcomes.writes:
            return Error(StatusCode.ABORTED, _TOO_LARGE)
        return kept.answer

    def has_stored_failure(self, key: CallKey) -> bool:
        return self.records.has_failure(key)

    def drop(self, key: CallKey) -> None:
        """Forgets an answer that its client has, which then need not be stored either."""
        self._forget(key)
        self.records.drop(key)

    def tick(self) -> None:
        self._ticks += 1
        self.records.tick()
        while self._kept:
            key, oldest = next(iter(self._kept.items()))
            if self._ticks - oldest.kept_at <= limits.OUTCOME_SECONDS:
                return
            self._forget(key)

    def _forget(self, key: CallKey) -> None:
        if self._kept.pop(key, None) is not None:
            self._bytes -= self._sizes.pop(key, 0)

    def _keep_reply(self, key: CallKey, reply: Reply) -> None:
        if (size := result_bytes(reply.results)) > limits.MAX_KEPT_ANSWER_BYTES:
            self._add(key, None)
            return
        self._add(key, reply)
        self._sizes[key] = size
        self._bytes += size
        # The oldest have most likely arrived, but a client does not say so of a call that it sent twice.
        while self._bytes > limits.MAX_KEPT_ANSWER_BYTES:
            oldest, freed = self._sizes.popitem(last=False)
            self._kept[oldest] = self._kept[oldest]._replace(answer=None)
            self._bytes -= freed

    def _add(self, key: CallKey, answer: Reply | Error | None) -> None:
        self._kept[key] = _Kept(answer, self._ticks, self._outcomes.writes)
