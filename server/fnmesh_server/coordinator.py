"""The asyncio shell around the core: it reports events to the core, and performs the core's actions."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from google.protobuf.message import Message
from grpc import StatusCode

from fnmesh_graph.library import Library
from fnmesh_protos.errors import Error
from fnmesh_server.cluster.gate import Gate
from fnmesh_server.cluster.links import WorkerLinks
from fnmesh_server.cluster.roster import Roster
from fnmesh_server.cluster.supervisor import Supervisor
from fnmesh_server.failures import as_error
from fnmesh_server.journal.writer import JournalWriter, Write
from fnmesh_server.planning.cache import Build
from fnmesh_server.state.changes import Change, SetValue
from fnmesh_server.state.outcomes import CANCELLED, CallKey, Refusal, Reply
from fnmesh_server.transactions import actions
from fnmesh_server.transactions.calls import Answer, Call, Planned
from fnmesh_server.transactions.core import Core
from fnmesh_server.transactions.locks import Claims
from fnmesh_server.transactions.operations import Goal, Job, Operation, Request, Reserve

log = logging.getLogger(__name__)

T = TypeVar("T")

_DATABASE_AWAY = Refusal(
    StatusCode.DEADLINE_EXCEEDED, "the call ran out of time while the database was away, and had no effect"
)

clock = time.perf_counter
# The core's waiters are callbacks here. Each is called once, and must not block.
OnAnswer = Callable[[Any], None]


class Observer(Protocol):
    def on_dispatch(self, call: Call, orders: Sequence[actions.Send]) -> None:
        """Takes a call's orders before they leave, and may mark them for profiling."""

    def on_end(self, call: Call, answer: Reply | Error) -> None: ...


class Coordinator:
    def __init__(
        self,
        core: Core,
        links: WorkerLinks,
        supervisor: Supervisor,
        journal: JournalWriter | None,
        roster: Roster,
        gate: Gate,
        observers: Sequence[Observer],
    ) -> None:
        self.gate = gate
        self._roster = roster
        self._core = core
        self._links = links
        self._supervisor = supervisor
        self._journal = journal
        self._observers = observers
        self._loop = asyncio.get_running_loop()
        self._planning_threads = ThreadPoolExecutor(8, "planner")
        self._is_performing = False
        # What to cancel when a call ends: its timer, its uploads, or a job's task.
        self._pending: dict[Call, list[asyncio.TimerHandle | asyncio.Task[None]]] = {}
        self._writes: dict[Call, Write] = {}  # those that are on their way to the journal
        self.locked = core.locked
        links.on_event = self._perform_actions
        self.knows, self.is_locked, self.is_running_on = core.knows, core.is_locked, core.is_running_on

    # Events. Each is the core's method of the same name, followed by the actions that it causes.

    def submit(self, request: Request, on_answer: OnAnswer) -> None:
        self._report(self._core.submit, request, on_answer)

    def join(self, key: CallKey, on_answer: OnAnswer) -> None:
        self._report(self._core.join, key, on_answer)

    def abandon(self, on_answer: OnAnswer) -> None:
        self._report(self._core.abandon, on_answer)

    def forget_outcome(self, key: CallKey) -> None:
        self._report(self._core.forget_outcome, key)

    def forget_plans(self, library: Library) -> None:
        self._report(self._core.forget_plans, {entry.identity for entry in library.entries.values()})

    def tick(self) -> None:
        self._report(self._core.tick, self._links.heard_from() | self._supervisor.computing())
        self._roster.save()
        if self._journal is not None:
            self._journal.flush()

    @contextlib.asynccontextmanager
    async def retiring(self, name: str) -> AsyncIterator[None]:
        """Removes a worker for a block that must commit, and only then ends its process.

        So if the leader dies first, its successor finds the worker, and can drain it again.
        """
        with self._links.retiring(name):
            self._report(self._core.retire_worker, name)
            self._roster.save()
            yield
        await self._supervisor.retire(name)

    # The same, for coroutines. Cancelling one abandons what it waits for.

    def start(self, request: Request) -> "asyncio.Future[Answer]":
        """Submits a request, and returns the future of its answer."""
        return self._await(self._core.submit, request)

    async def run(self, request: Request) -> Reply:
        """Runs a request as a transaction of its own, and returns its reply or raises its error."""
        return _expect(Reply, await self.start(request))

    async def plan(self, operation: Operation, goal: Goal = Goal.PLAN) -> Planned:
        return _expect(Planned, await self.start(Request(operation, goal=goal)))

    async def cancel(self, key: CallKey) -> Reply:
        answer = self._await(self._core.cancel, key)
        for call in [call for call in self._writes if call.request.key == key]:
            self._withdraw(call, Error(*CANCELLED))
        return _expect(Reply, await answer)

    async def run_job(self, key: CallKey, work: Callable[["Transaction"], Awaitable[None]]) -> bytes:
        """Runs a workflow once for its key, and returns the response that it commits."""
        return (await self.run(Request(Job(work), key))).response

    @contextlib.asynccontextmanager
    async def reserve(self, claims: Claims) -> AsyncIterator[Callable[[], bool]]:
        """Waits its turn for locks, and holds them for the block. It yields a test of whether others wait."""
        granted = asyncio.Event()

        def on_answer(_: Answer) -> None:
            granted.set()

        self.submit(Request(Reserve(claims)), on_answer)
        try:
            await granted.wait()
            yield lambda: self._core.delays_others(on_answer)
        finally:
            self.abandon(on_answer)

    def _await(self, event: Callable[..., object], *args: object) -> "asyncio.Future[Answer]":
        future: asyncio.Future[Answer] = self._loop.create_future()

        def on_answer(answer: Answer) -> None:
            if not future.done():
                future.set_result(answer)

        future.add_done_callback(lambda done: self.abandon(on_answer) if done.cancelled() else None)
        self._report(event, *args, on_answer)
        return future

    # Actions.

    def _report(self, event: Callable[..., object], *args: object) -> None:
        try:
            event(*args)
        finally:
            self._perform_actions()

    def _perform_actions(self) -> None:
        if self._is_performing:
            return  # an action has reported an event, whose actions come after those that are waiting
        self._is_performing = True
        try:
            while (action := self._core.next_action()) is not None:
                try:
                    self._perform(action)
                except Exception as exception:
                    self._on_action_failed(action, as_error(exception))
        finally:
            self._is_performing = False
            self._links.flush()

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Respond():
                action.waiter(action.answer)
            case actions.Send():
                self._links.queue(action.worker, action.message)
            case actions.Dispatch():
                self._dispatch(*action)
            case actions.Ended(call, answer):
                self._cancel_pending(call)
                for observer in self._observers:
                    observer.on_end(call, answer)
            case actions.SetTimer(call, seconds):
                self._pending[call] = [self._loop.call_later(seconds, self._expire, call)]
            case actions.Record(call, changes) if self._journal is not None:
                self._writes[call] = self._journal.write(changes, functools.partial(self._on_recorded, call))
            case actions.RecordLater(change) if self._journal is not None:
                self._journal.write_later(change)
            case actions.Compute(build):
                computing = self._loop.run_in_executor(self._planning_threads, _run_build, build)
                computing.add_done_callback(
                    lambda done: self._report(self._core.computed, build, done.result())
                )
            case actions.StartJob(call):
                self._pending[call] = [asyncio.create_task(self._run_job(call))]
            case actions.StopJob(call):
                self._cancel_pending(call)
            case actions.Reload(worker, numbers):
                self._links.reload(worker, numbers)
            case actions.Disconnect(worker, why):
                log.warning("%s %s", worker, why)
                self._links.close(worker)
                self._supervisor.restart(worker)

    def _on_action_failed(self, action: actions.Action, error: Error) -> None:
        """Tells the core that an action could not be performed.

        Whatever went wrong, the call must be answered and give up its locks.
        """
        match action:
            case actions.Dispatch(call):
                self._core.fail(call, error)
            case actions.Record(call):
                self._core.recorded(call, error)
            case actions.Compute(build):
                self._core.computed(build, error)

    def _on_recorded(self, call: Call, error: Error | None) -> None:
        del self._writes[call]
        self._report(self._core.recorded, call, error)

    def _expire(self, call: Call) -> None:
        self._report(self._core.expire, call)
        self._withdraw(call, Error(*_DATABASE_AWAY))

    def _withdraw(self, call: Call, error: Error) -> None:
        """Stops a call that is committing, if its record turns out to be waiting for the database."""
        if self._journal is not None and call in self._writes:
            self._journal.withdraw(self._writes[call], error)

    def _dispatch(self, call: Call, orders: Sequence[actions.Send]) -> None:
        for observer in self._observers:
            observer.on_dispatch(call, orders)
        # A client leaves its shared memory alone until it is answered, but a write is committed after that.
        may_lend = not call.built_program.writes
        for order in orders:
            if upload := self._links.send(*order, may_lend=may_lend):
                self._pending.setdefault(call, []).append(upload)

    def _cancel_pending(self, call: Call) -> None:
        for pending in self._pending.pop(call, ()):
            pending.cancel()

    async def _run_job(self, call: Call) -> None:
        assert isinstance(call.request.operation, Job)
        error = Error(*CANCELLED)
        try:
            await call.request.operation.work(
                Transaction(
                    functools.partial(self._core.begin_commit, call),
                    functools.partial(self._await, self._core.commit_job, call),
                )
            )
        except Exception as exception:
            error = as_error(exception)
        finally:
            self._pending.pop(call, None)
            self._report(self._core.finish_job, call, error)


class Transaction:
    """Lets a job commit. Until it begins to, a cancellation stops the job, which then has had no effect."""

    def __init__(self, begin: Callable[[], None], commit: Callable[..., Awaitable[Answer]]) -> None:
        # A job calls this itself only if it must change something outside the catalog first.
        self.begin_commit = begin
        self._commit = commit

    async def commit(self, changes: Sequence[Change], response: Message) -> None:
        """Stores and applies the changes, all or none. The response is the answer, also to any retry."""
        assert not any(isinstance(change, SetValue) for change in changes), "only a call can write a value"
        _expect(Reply, await self._commit(changes, Reply(response.SerializeToString())))


def _run_build(build: Build[Any]) -> Any:
    assert build.work is not None
    try:
        return build.work()
    except Exception as exception:
        return as_error(exception)


def _expect(kind: type[T], answer: Answer) -> T:
    if isinstance(answer, Error):
        raise answer
    assert isinstance(answer, kind)
    return answer
