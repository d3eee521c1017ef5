"""The answers to recent requests by idempotency key, so that one that is sent again has no second effect."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.staging import Staged
from fnmesh_server import limits
from fnmesh_server.state.resources import Reference

# A call that wrote nothing can be run again, so only a small answer to one is worth keeping.
_SMALL_BYTES = 1 << 16


class CallKey(NamedTuple):
    """A request's idempotency key. The coordinator's own calls have no namespace, and need no id."""

    namespace: str = ""
    call_id: str = ""
    owner: str = ""  # the name of the token that sent it, if that is from a file of tokens


class Reply(NamedTuple):
    response: bytes = b""  # the RPC's response message, without the results
    results: Sequence[Tensor | Staged | Reference] = ()


class Refusal(NamedTuple):
    code: StatusCode
    message: str


CANCELLED = Refusal(StatusCode.CANCELLED, "the call was cancelled, and had no effect")
RESULTS_DROPPED = Refusal(
    StatusCode.ALREADY_EXISTS,
    "a call with this id has taken effect, but its results were too large to keep; read the variables",
)


class _Outcome(NamedTuple):
    answer: Reply | Refusal
    kept_at: int  # in ticks
    size: int
    wrote: bool


class Outcomes:
    def __init__(self) -> None:
        self.writes = 0  # the requests that have ever changed anything
        self._outcomes: OrderedDict[CallKey, _Outcome] = OrderedDict()
        self._with_results: OrderedDict[CallKey, None] = OrderedDict()
        self._bytes = self._ticks = 0

    def __contains__(self, key: CallKey) -> bool:
        return key in self._outcomes

    def find(self, key: CallKey) -> Reply | Error | None:
        if (outcome := self._outcomes.get(key)) is None:
            return None
        return outcome.answer if isinstance(outcome.answer, Reply) else Error(*outcome.answer)

    def took_effect(self, key: CallKey) -> bool:
        return key in self._outcomes and self._outcomes[key].answer is not CANCELLED

    def wrote(self, key: CallKey) -> bool:
        return key in self._outcomes and self._outcomes[key].wrote

    def keep(self, key: CallKey, answer: Reply | Refusal, wrote: bool) -> None:
        size = result_bytes(answer.results) if isinstance(answer, Reply) else 0
        if key in self._outcomes or (not wrote and size > _SMALL_BYTES):
            return
        self._outcomes[key] = _Outcome(answer, self._ticks, size, wrote)
        self.writes += wrote
        if size:
            self._with_results[key] = None
            self._bytes += size
        while self._bytes > limits.MAX_OUTCOME_BYTES:
            oldest, _ = self._with_results.popitem(last=False)
            outcome = self._outcomes[oldest]
            self._bytes -= outcome.size
            self._outcomes[oldest] = outcome._replace(answer=RESULTS_DROPPED, size=0)
            if not outcome.wrote:
                self.drop(oldest)

    def drop(self, key: CallKey) -> None:
        if (outcome := self._outcomes.pop(key, None)) is not None:
            self._bytes -= outcome.size
            self._with_results.pop(key, None)

    def tick(self) -> list[CallKey]:
        """Counts a second, and returns the keys whose outcomes have been kept for long enough."""
        self._ticks += 1
        expired = []
        for key, outcome in self._outcomes.items():
            if self._ticks - outcome.kept_at <= limits.OUTCOME_SECONDS:
                break
            expired.append(key)
        return expired


def result_bytes(results: Iterable[Tensor | Staged | Reference]) -> int:
    total = 0
    for result in results:
        total += 0 if isinstance(result, Reference) else result.nbytes
        if isinstance(result, np.ndarray) and result.dtype == object:
            total += sum(map(len, result.flat))
    return total
