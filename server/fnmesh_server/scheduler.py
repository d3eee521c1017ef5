"""Orders calls and decides their fate. A state machine without I/O: events go in, and actions come out.

    queued -> preparing -> (waiting) -> running -> (recording) -> committed

A call can be refused in any phase before recording. A lost worker sends its running calls back to
preparing if the mesh is durable, and refuses them if not.
"""

import enum
import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from fnmesh_protos.errors import Error, unavailable
from fnmesh_server import limits
from fnmesh_server.locks import Locks

Call = TypeVar("Call", bound=Hashable)
Claims: TypeAlias = Mapping[Any, bool]


@dataclass(frozen=True, slots=True)
class Prepare(Generic[Call]):
    """The call holds its locks: check and plan it, then report `reclaim`, `planned` or `fail`."""

    call: Call


@dataclass(frozen=True, slots=True)
class Dispatch(Generic[Call]):
    call: Call
    attempt: int


class Abort(NamedTuple):
    attempt: int
    workers: Collection[str]


@dataclass(frozen=True, slots=True)
class Record(Generic[Call]):
    """Write the call's effects to the journal, then report `recorded`."""

    call: Call


@dataclass(frozen=True, slots=True)
class Commit(Generic[Call]):
    """Tell the workers, and answer the caller."""

    call: Call
    attempt: int


@dataclass(frozen=True, slots=True)
class Refuse(Generic[Call]):
    call: Call
    error: Error


Action: TypeAlias = Prepare[Call] | Dispatch[Call] | Abort | Record[Call] | Commit[Call] | Refuse[Call]


class _Phase(enum.Enum):
    QUEUED = enum.auto()
    PREPARING = enum.auto()
    WAITING = enum.auto()
    RUNNING = enum.auto()
    RECORDING = enum.auto()


@dataclass(slots=True)
class _Progress:
    phase: _Phase = _Phase.QUEUED
    workers: Collection[str] = ()
    writes: bool = False
    attempt: int = 0
    tries: int = 0
    busy: set[str] = field(default_factory=set)


class Scheduler(Generic[Call]):
    def __init__(self, durable: bool) -> None:
        self._durable = durable
        self._locks: Locks[Call] = Locks()
        self._calls: dict[Call, _Progress] = {}
        self._attempts: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._newest = 0
        self._up: set[str] = set()
        self._seconds_down: dict[str, int] = {}

    def is_idle(self) -> bool:
        return not self._calls and not self._attempts and self._locks.is_idle()

    def is_preparing(self, call: Call) -> bool:
        return call in self._calls and self._calls[call].phase is _Phase.PREPARING

    def is_running_on(self, worker: str) -> bool:
        return any(worker in self._calls[call].workers for call in self._attempts.values())

    def call_of(self, attempt: int) -> Call | None:
        return self._attempts.get(attempt)

    def oldest_attempt(self) -> int:
        return next(iter(self._attempts), self._newest + 1)

    def submit(self, call: Call, claims: Claims) -> list[Action[Call]]:
        self._calls[call] = _Progress()
        return self._prepare(self._locks.acquire(call, claims))

    def reclaim(self, call: Call, claims: Claims) -> list[Action[Call]]:
        """A call that was queued before its needs were known keeps its turn, unless it needs more."""
        if self._locks.covers(call, claims):
            return self._prepare([call, *self._locks.narrow(call, claims)])
        self._calls[call].phase = _Phase.QUEUED
        return self._prepare([*self._locks.release(call), *self._locks.acquire(call, claims)])

    def planned(self, call: Call, workers: Collection[str], writes: bool) -> list[Action[Call]]:
        progress = self._calls[call]
        progress.workers, progress.writes = workers, writes
        if not self._up.issuperset(workers):
            progress.phase = _Phase.WAITING
            return []
        self._newest = next(self._numbers)
        progress.phase, progress.attempt, progress.busy = _Phase.RUNNING, self._newest, set(workers)
        progress.tries += 1
        self._attempts[progress.attempt] = call
        return [Dispatch(call, progress.attempt)]

    def done(self, attempt: int, worker: str) -> list[Action[Call]]:
        if (call := self._running(attempt)) is None:
            return []
        progress = self._calls[call]
        progress.busy.discard(worker)
        if progress.busy:
            return []
        if self._durable and progress.writes:
            progress.phase = _Phase.RECORDING
            return [Record(call)]
        return [Commit(call, attempt), *self._end(call)]

    def failed(self, attempt: int, error: Error, retry: bool) -> list[Action[Call]]:
        if (call := self._running(attempt)) is None:
            return []
        progress = self._calls[call]
        if not retry:
            return self.fail(call, error)
        if progress.tries >= limits.MAX_TRIES:
            error.message += f"; the call was tried {progress.tries} times, and had no effect"
            return self.fail(call, error)
        del self._attempts[attempt]
        return [Abort(attempt, progress.workers), *self._prepare([call])]

    def recorded(self, call: Call, error: Error | None) -> list[Action[Call]]:
        progress = self._calls[call]
        if error is None:
            return [Commit(call, progress.attempt), *self._end(call)]
        progress.phase = _Phase.RUNNING
        return self.fail(call, error)

    def fail(self, call: Call, error: Error) -> list[Action[Call]]:
        """Refuses a call, unless it is over or its record is being written: then nothing happens."""
        progress = self._calls.get(call)
        if progress is None or progress.phase is _Phase.RECORDING:
            return []
        aborts = [Abort(progress.attempt, progress.workers)] if progress.phase is _Phase.RUNNING else []
        return [*aborts, Refuse(call, error), *self._end(call)]

    def worker_up(self, worker: str) -> list[Action[Call]]:
        self._up.add(worker)
        self._seconds_down.pop(worker, None)
        return self._prepare(self._in_phase(_Phase.WAITING))

    def worker_down(self, worker: str, why: str) -> list[Action[Call]]:
        self._up.discard(worker)
        self._seconds_down.setdefault(worker, 0)
        # A waiting call looks again, since its variables may just have been lost.
        actions = self._prepare(
            [call for call in self._in_phase(_Phase.WAITING) if worker in self._calls[call].workers]
        )
        for call in self._in_phase(_Phase.RUNNING):
            if worker in self._calls[call].workers:
                error = unavailable(f"the worker {why} during the call").at(worker=worker)
                actions += self.failed(self._calls[call].attempt, error, retry=self._durable)
        return actions

    def tick(self) -> list[Action[Call]]:
        """A second has passed."""
        for worker in self._seconds_down:
            self._seconds_down[worker] += 1
        gone = {
            worker for worker, seconds in self._seconds_down.items() if seconds > limits.WORKER_WAIT_SECONDS
        }
        actions = []
        for call in self._in_phase(_Phase.WAITING) if gone else ():
            if absent := gone.intersection(self._calls[call].workers):
                error = unavailable(f"the worker has been away for over {limits.WORKER_WAIT_SECONDS} seconds")
                actions += self.fail(call, error.at(worker=min(absent)))
        return actions

    def _in_phase(self, phase: _Phase) -> list[Call]:
        return [call for call, progress in self._calls.items() if progress.phase is phase]

    def _running(self, attempt: int) -> Call | None:
        call = self._attempts.get(attempt)
        return call if call is not None and self._calls[call].phase is _Phase.RUNNING else None

    def _prepare(self, calls: list[Call]) -> list[Action[Call]]:
        for call in calls:
            self._calls[call].phase = _Phase.PREPARING
        return [Prepare(call) for call in calls]

    def _end(self, call: Call) -> list[Action[Call]]:
        self._attempts.pop(self._calls.pop(call).attempt, None)
        return self._prepare(self._locks.release(call))
