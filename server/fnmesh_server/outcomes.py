"""The answers to recent requests, by call id, so that a request that is sent again has no second effect."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_server import limits
from fnmesh_server.calls import Reply

# A namespace and a call id.
Key: TypeAlias = tuple[str, str]

# A call that wrote nothing can be run again, so only a small answer to one is worth keeping.
_SMALL_BYTES = 1 << 16
RESULTS_DROPPED = (
    StatusCode.ALREADY_EXISTS,
    "a call with this id has taken effect, but its results were too large to keep; read the variables",
)


class _Outcome(NamedTuple):
    answer: Reply | tuple[StatusCode, str]
    time: float
    size: int
    wrote: bool


class Outcomes:
    def __init__(self, on_dropped: Callable[[Key], None]) -> None:
        """`on_dropped` hears of each writing call's outcome that is no longer kept."""
        self._on_dropped = on_dropped
        self._outcomes: OrderedDict[Key, _Outcome] = OrderedDict()
        self._sized: OrderedDict[Key, None] = OrderedDict()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._outcomes)

    def find(self, key: Key) -> Reply | Error | None:
        if (outcome := self._outcomes.get(key)) is None:
            return None
        return outcome.answer if isinstance(outcome.answer, Reply) else Error(*outcome.answer)

    def took_effect(self, key: Key) -> bool:
        return key in self._outcomes and (
            self._outcomes[key].wrote or isinstance(self._outcomes[key].answer, Reply)
        )

    def keep(self, key: Key, answer: Reply | tuple[StatusCode, str], wrote: bool) -> None:
        size = result_bytes(answer.results) if isinstance(answer, Reply) else 0
        if not key[1] or key in self._outcomes or (not wrote and size > _SMALL_BYTES):
            return
        self._outcomes[key] = _Outcome(answer, time.monotonic(), size, wrote)
        if size:
            self._sized[key] = None
            self._bytes += size
        while self._bytes > limits.MAX_OUTCOME_BYTES:
            oldest, _ = self._sized.popitem(last=False)
            outcome = self._outcomes[oldest]
            self._bytes -= outcome.size
            self._outcomes[oldest] = outcome._replace(answer=RESULTS_DROPPED, size=0)
            if not outcome.wrote:
                self.drop(oldest)

    def drop(self, key: Key) -> None:
        if (outcome := self._outcomes.pop(key, None)) is not None:
            self._bytes -= outcome.size
            self._sized.pop(key, None)
            if outcome.wrote:
                self._on_dropped(key)

    def expire(self) -> None:
        while (
            self._outcomes
            and next(iter(self._outcomes.values())).time < time.monotonic() - limits.OUTCOME_SECONDS
        ):
            self.drop(next(iter(self._outcomes)))


def result_bytes(results: list[Tensor]) -> int:
    return sum(
        result.nbytes + (sum(map(len, result.flat)) if result.dtype == object else 0) for result in results
    )
