"""Stores the answers to submitted reads and failures, so that a restart does not change their order.

Such a call leaves nothing in the journal. If its answer were lost with the coordinator, it would run again
behind the later writes of its client, which are in the journal. So an answer that the client has not
confirmed goes into the same sync as that client's next write. A client that does not write stores nothing.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import rpc, staging
from fnmesh_protos.v1.mesh_pb2 import Failure
from fnmesh_server import limits
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.state.changes import KeepOutcome
from fnmesh_server.state.outcomes import CallKey, Outcomes, Reply
from fnmesh_server.state.resources import ResourceKind
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.calls import Call
from fnmesh_server.transactions.locks import Claims

_OVERTAKEN = (
    "the coordinator restarted before the results arrived, and they were too large to store or were left on "
    "the workers. The call had no effect, and a later call of this client may have changed what it read; "
    "call it again if that does not matter, and otherwise wait for such a result before you write"
)


@dataclass(eq=False, slots=True)
class ClientWaiter:
    """Waits in the core for the answer to a call, and says which client sent it."""

    on_answer: Callable[[Reply | Error], None]
    client: Hashable
    needs_record: bool  # whether later calls may follow it, and its id is for this call alone

    def __call__(self, answer: Reply | Error) -> None:
        self.on_answer(answer)


class _Unconfirmed(NamedTuple):
    client: Hashable
    failure: Failure | None  # None for a reply, which is stored if it is among the outcomes
    reads: Claims | None  # for a reply that cannot be stored, which only a write to one of these spoils
    ended_at: int  # in ticks


def failure_key(key: CallKey) -> CallKey:
    """Returns where a call's failure is stored. Under its own key, it would count as having taken effect."""
    return key._replace(namespace=f"{key.namespace}\1")  # no user's namespace has that character


class AnswerRecords:
    """With a journal, it must be among the coordinator's observers. Without one, it does nothing."""

    def __init__(self, outcomes: Outcomes, journal: JournalWriter | None) -> None:
        self._outcomes = outcomes
        self._journal = journal
        self._unconfirmed: OrderedDict[CallKey, _Unconfirmed] = OrderedDict()
        self._by_client: dict[Hashable, dict[CallKey, _Unconfirmed]] = {}
        self._early_steps: set[Call] = set()  # the writes that were dispatched before their turn
        self._ticks = 0

    def has_failure(self, key: CallKey) -> bool:
        return self._journal is not None and failure_key(key) in self._outcomes

    def find_failure(self, key: CallKey) -> Error | None:
        stored = None if self._journal is None else self._outcomes.find(failure_key(key))
        return rpc.from_failure(Failure.FromString(stored.response)) if isinstance(stored, Reply) else None

    def on_dispatch(self, call: Call, orders: Sequence[Send]) -> None:
        if call.attempt is not None and call.attempt.is_recorded:
            self._store_ahead_of(call)
            if call.attempt.is_early:
                self._early_steps.add(call)

    def on_end(self, call: Call, answer: Reply | Error) -> None:
        self._early_steps.discard(call)
        for waiter in call.waiters:
            if not isinstance(waiter, ClientWaiter) or not waiter.needs_record:
                continue
            key = call.request.key
            if isinstance(answer, Error):
                self.on_failure(waiter.client, key, answer)
            elif reads := _only_reads(call):
                fits = key in self._outcomes and all(isinstance(x, np.ndarray) for x in answer.results)
                self._add(waiter.client, key, reads=None if fits else reads)

    def on_failure(self, client: Hashable, key: CallKey, error: Error) -> None:
        if self._journal is not None and key.call_id and not staging.is_lost(error):
            self._add(client, key, rpc.to_failure(error))

    def drop(self, key: CallKey) -> None:
        """Notes that an answer need not be stored. Its client may confirm it on any connection."""
        if (ended := self._unconfirmed.pop(key, None)) is not None:
            del self._by_client[ended.client][key]
            if not self._by_client[ended.client]:
                del self._by_client[ended.client]

    def tick(self) -> None:
        self._ticks += 1
        while self._unconfirmed:
            key, oldest = next(iter(self._unconfirmed.items()))
            if self._ticks - oldest.ended_at <= limits.OUTCOME_SECONDS:
                return
            self.drop(key)

    def _add(
        self, client: Hashable, key: CallKey, failure: Failure | None = None, reads: Claims | None = None
    ) -> None:
        self.drop(key)
        ended = self._unconfirmed[key] = _Unconfirmed(client, failure, reads, self._ticks)
        self._by_client.setdefault(client, {})[key] = ended
        for step in self._early_steps:
            self._store_ahead_of(step)

    def _store_ahead_of(self, write: Call) -> None:
        assert write.binding is not None
        claims = write.binding.claims
        for client in (waiter.client for waiter in write.waiters if isinstance(waiter, ClientWaiter)):
            for key, ended in list(self._by_client.get(client, {}).items()):
                if ended.reads is None or any(map(claims.get, ended.reads)):
                    self.drop(key)
                    self._store(key, ended)

    def _store(self, key: CallKey, ended: _Unconfirmed) -> None:
        assert self._journal is not None
        reply = self._outcomes.find(key) if ended.failure is None and ended.reads is None else None
        if not isinstance(reply, Reply):
            failure = ended.failure or rpc.to_failure(Error(StatusCode.ABORTED, _OVERTAKEN))
            key, reply = failure_key(key), Reply(failure.SerializeToString())
        # The core deletes the record of an outcome that wrote, once that is confirmed or has grown old.
        self._outcomes.drop(key)
        self._outcomes.keep(key, reply, wrote=True)
        self._journal.write_later(KeepOutcome(key, reply, wrote=True))


def _only_reads(call: Call) -> Claims:
    """Returns the locks of a call that has read variables and is not in the journal, and else none."""
    assert call.binding is not None and call.invocation is not None
    if call.binding.writes_state or call.invocation.source.reads_constants:
        return {}
    return call.binding.claims if any(key.kind is ResourceKind.VARIABLE for key in call.binding.keys) else {}
