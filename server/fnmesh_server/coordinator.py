"""Takes calls through the scheduler, and performs the actions that it asks for."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from grpc import StatusCode

from fnmesh_graph.building import node_frames
from fnmesh_graph.library import Library
from fnmesh_protos import rpc, shared_memory
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.v1.link_pb2 import Message
from fnmesh_protos.values import Portable
from fnmesh_server import records
from fnmesh_server.arguments import Handle
from fnmesh_server.calls import Call, Reply, Reservation, SharedReservation
from fnmesh_server.catalog import Catalog, Variable
from fnmesh_server.cluster import Cluster, Worker
from fnmesh_server.outcomes import Key, Outcomes
from fnmesh_server.placement.rooms import Rooms
from fnmesh_server.planner import Plan, Planner, Program
from fnmesh_server.preparer import Preparer
from fnmesh_server.profiling import Profiler
from fnmesh_server.recorder import Recorder
from fnmesh_server.scheduler import (
    Abort,
    Action,
    Claims,
    Commit,
    Dispatch,
    Prepare,
    Record,
    Refuse,
    Scheduler,
)
from fnmesh_storage.journal import Change, Journal

log = logging.getLogger(__name__)

T = TypeVar("T")

_SOURCE_FRAMES = 5
_CANCELLED = (StatusCode.CANCELLED, "the call was cancelled, and had no effect")


class Coordinator:
    def __init__(self, journal: Journal | None, plugins: Sequence[str]) -> None:
        self.catalog = Catalog()
        self.cluster = Cluster(self, plugins)
        self.planner = Planner(self.cluster.kernels, self.cluster.shape_rules, self.cluster.forget_plan)
        self.preparer = Preparer(self.catalog, self.cluster, self.planner)
        self.rooms = Rooms(self.catalog, self.cluster)
        self.profiler = Profiler()
        self.outcomes = Outcomes(self._on_outcome_dropped)
        self.recorder = None if journal is None else Recorder(journal)
        # Each is told of every call as it ends.
        self.observers: list[Callable[[Call, Reply | Error], None]] = []
        self._scheduler: Scheduler[Call] = Scheduler(durable=journal is not None)
        self._by_id: dict[Key, Call] = {}
        self._actions: deque[Action[Call]] = deque()
        self._loop = asyncio.get_running_loop()
        if journal is not None:
            records.load(journal, self.catalog, self.outcomes)
            for variable in self.catalog.variables():
                self.cluster.expect(variable.device)
            for name in self.cluster.workers:
                self._scheduler.worker_down(name, "has not joined")

    def has_kernel(self, op: str) -> bool:
        # Before any worker has joined, nobody knows which kernels there are. Planning checks again.
        return op in self.cluster.kernels or not self.cluster.kernels

    def is_running_on(self, worker: str) -> bool:
        return self._scheduler.is_running_on(worker)

    def tick(self) -> None:
        """A second has passed."""
        self.cluster.tick(self._scheduler.oldest_attempt())
        self._perform(self._scheduler.tick())
        self.outcomes.expire()
        if self.recorder is not None:
            self.recorder.flush()

    # What clients ask for.

    def knows(self, key: Key) -> bool:
        return key in self._by_id or self.outcomes.find(key) is not None

    def find(self, key: Key) -> Call | Reply | Error | None:
        """The running call with an id, which the asker now waits for too, or else its outcome."""
        if (call := self._by_id.get(key)) is not None:
            call.waiters += 1
            return call
        return self.outcomes.find(key)

    def submit(self, call: Call) -> None:
        call.waiters += 1
        if call.call_id:
            self._by_id[call.namespace, call.call_id] = call
        if call.deadline is not None:
            call.timer = self._loop.call_at(call.deadline, self._expire, call)
        try:
            self.preparer.hold_arguments(call)
            # Until it is known what the call does, it may write all that it is given.
            claims: Claims = dict.fromkeys(call.held.values(), call.may_write) if call.takes_locks else {}
            if call.function is not None and self.cluster.kernels:
                call.planning = self.preparer.program(call)
                if call.planning.done() and not call.planning.exception():
                    claims = self.preparer.claim(call, call.planning.result())
        except Error as error:
            self._end(call, error)
        else:
            self._perform(self._scheduler.submit(call, claims))

    def abandon(self, call: Call) -> None:
        """A waiter has gone. A call that nobody waits for is undone, and runs anew if it is sent again."""
        call.waiters -= 1
        if not call.waiters:
            self._perform(self._scheduler.fail(call, Error(*_CANCELLED)))

    async def cancel(self, key: Key) -> bool:
        """Whether the call has had no effect. If so, its id is barred: a copy may be on its way."""
        while (call := self._by_id.get(key)) is not None:
            self._perform(self._scheduler.fail(call, Error(*_CANCELLED)))
            if not isinstance(await asyncio.shield(call.answer), Error):
                return False
        self.outcomes.keep(key, _CANCELLED, wrote=False)
        return not self.outcomes.took_effect(key)

    async def resolve(self, call: Call) -> Program:
        """The program of a call that will not run, whose variables need not exist yet."""
        with self._holding(call):
            return await self._resolve(call)

    async def plan(self, call: Call) -> Plan:
        """The plan of a call that will not run."""
        with self._holding(call):
            call.check()
            return await asyncio.shield(self.preparer.plan(call, await self._resolve(call)))

    async def _resolve(self, call: Call) -> Program:
        if not self.cluster.kernels:
            raise unavailable("no worker has joined yet; start one with `fnmesh worker --join`")
        program = await asyncio.shield(self.preparer.program(call))
        self.preparer.claim(call, program, explaining=True)
        return program

    @contextlib.contextmanager
    def _holding(self, call: Call) -> Iterator[None]:
        try:
            self.preparer.hold_arguments(call)
            yield
        except Error as error:
            raise error.at(function=call.function and call.function.name) from None
        finally:
            self.preparer.let_go(call)

    # For operations that are made of many calls.

    async def run(self, call: Call) -> Reply:
        self.submit(call)
        try:
            answer = await asyncio.shield(call.answer)
        finally:
            self.abandon(call)
        if isinstance(answer, Error):
            raise answer
        return answer

    @contextlib.asynccontextmanager
    async def reserve(
        self, namespace: str, names: Iterable[str], *, writing: bool
    ) -> AsyncIterator[Mapping[str, Variable]]:
        """Takes its turn among the calls, and then holds the variables' locks for the block."""
        kind = Reservation if writing else SharedReservation
        reservation = kind(namespace=namespace, arguments=[Handle(name) for name in names])
        self.submit(reservation)
        try:
            if reservation.answer.done() and isinstance(refusal := reservation.answer.result(), Error):
                raise refusal
            await reservation.granted.wait()
            yield reservation.held
        finally:
            self.abandon(reservation)

    def earlier_response(self, key: Key) -> bytes | None:
        """What the request with this id was answered, if it has been."""
        if isinstance(earlier := self.outcomes.find(key), Error):
            raise earlier
        return None if earlier is None else earlier.response

    async def record(self, key: Key, changes: Sequence[Change], reply: Reply) -> None:
        """The commit point of a change that is not a call. Whoever asks then makes it in the catalog."""
        if self.recorder is not None:
            await self.recorder.written([*changes, *records.of_outcome(key, reply)])
        self.outcomes.keep(key, reply, wrote=True)

    # What the cluster reports.

    async def reload(self, worker: Worker) -> None:
        if self.recorder is None:
            return
        await self.recorder.written([])  # calls that were being recorded when it died are part of its state
        variables = self.catalog.variables_on(worker.name)
        for variable in variables:
            if variable.is_transient:
                self.catalog.lose(variable)
        # Noted now, since a restore may give these values to other names meanwhile.
        for resource, key in [(variable.resource, records.value_key(variable)) for variable in variables]:
            is_edits = False
            async for record in self.recorder.records(key):
                await worker.restore(resource, records.decode(record)[1][0], is_edits)
                is_edits = True

    def on_worker_up(self, worker: Worker) -> None:
        self._perform(self._scheduler.worker_up(worker.name))

    def on_worker_down(self, worker: Worker, why: str) -> None:
        if self.recorder is None:
            for variable in self.catalog.variables_on(worker.name):
                self.catalog.lose(variable)
        self._perform(self._scheduler.worker_down(worker.name, why))

    def on_report(self, worker: Worker, message: Message, values: list[Portable]) -> None:
        if message.HasField("failed"):
            failed = message.failed
            self._perform(
                self._scheduler.failed(failed.attempt, rpc.from_failure(failed.failure), failed.retry)
            )
        elif message.HasField("spans"):
            self.profiler.on_spans(worker.name, message.spans)
        elif (call := self._scheduler.call_of(message.done.attempt)) is not None:
            call.reported_at = time.perf_counter()
            call.reports[worker.name] = (message.done, values)
            self._perform(self._scheduler.done(message.done.attempt, worker.name))

    # The scheduler's actions.

    def _perform(self, actions: Iterable[Action[Call]]) -> None:
        """Actions happen in the order in which they were asked for, also those that actions cause."""
        is_nested = bool(self._actions)
        self._actions.extend(actions)
        while self._actions and not is_nested:
            try:
                self._perform_one(self._actions[0])
            except Exception as exception:
                log.exception("a call failed unexpectedly")
                self._recover(self._actions[0], _internal(exception))
            self._actions.popleft()

    def _recover(self, action: Action[Call], error: Error) -> None:
        """Whatever went wrong, the call must get an answer and give up its locks."""
        match action:
            case Record(call):
                self._actions.extend(self._scheduler.recorded(call, error))
            case Commit(call, attempt) if not call.answer.done():
                # Ahead of the calls that were waiting for its locks.
                self._actions.insert(1, Abort(attempt, list(call.reports)))
                self._actions.insert(2, Refuse(call, error))
            case Prepare(call) | Dispatch(call):
                self._actions.extend(self._scheduler.fail(call, error))

    def _perform_one(self, action: Action[Call]) -> None:
        match action:
            case Prepare(call):
                self._prepare(call)
            case Dispatch(call, attempt):
                self._dispatch(call, attempt)
            case Commit(call, attempt):
                self._commit(call, attempt)
            case Record(call):
                self._record(call)
            case Refuse(call, error):
                self._end(call, error)
            case Abort(attempt, workers):
                for name in workers:
                    self.cluster.workers[name].send(Message(abort=attempt))

    def _prepare(self, call: Call) -> None:
        if not self._scheduler.is_preparing(call):
            return None
        call.locked_at = call.locked_at or time.perf_counter()
        if isinstance(call, Reservation):
            return call.granted.set()
        try:
            if call.deadline is not None and self._loop.time() >= call.deadline:
                return self._expire(call)
            if not self.cluster.kernels:
                return self._await_first_worker(call)
            call.check()
            if call.function is None or call.planning is None:
                call.planning = self.preparer.program(call)
            if (program := self._when_ready(call, call.planning)) is None:
                return None
            if program is not call.claimed:
                return self._perform(self._scheduler.reclaim(call, self.preparer.claim(call, program)))
            call.plan = self._when_ready(call, self.preparer.plan(call, program))
        except Error as error:
            return self._perform(self._scheduler.fail(call, error))
        if call.plan is not None:
            self._perform(self._scheduler.planned(call, call.plan.shares, call.is_lasting()))
        return None

    def _await_first_worker(self, call: Call) -> None:
        """Nothing can be planned until a worker has said which kernels there are."""
        self.cluster.check_not_empty()
        self._perform(self._scheduler.planned(call, list(self.cluster.workers), writes=False))

    def _when_ready(self, call: Call, future: "asyncio.Future[T]") -> T | None:
        """The result, or None: then the call is prepared again when there is one."""
        if future.done():
            return future.result()

        def resume(_: object) -> None:
            if (failure := future.exception()) is None:
                self._perform([Prepare(call)])
            else:
                self._perform(
                    self._scheduler.fail(call, failure if isinstance(failure, Error) else _internal(failure))
                )

        future.add_done_callback(resume)
        return None

    def _dispatch(self, call: Call, attempt: int) -> None:
        assert call.plan is not None and call.claimed is not None
        call.reports, call.dispatched_at = {}, time.perf_counter()
        report = self.recorder is not None and call.reports_values and call.is_lasting()
        profile = bool(self.profiler.profiles) and self.profiler.on_dispatch(call, attempt, call.plan.shares)
        for name, share in call.plan.shares.items():
            worker = self.cluster.workers[name]
            if call.plan.id not in worker.plans:
                worker.plans.add(call.plan.id)
                worker.send(share.install)
            variables = [call.parts[i] for i in share.resources]
            message = Message()
            run = message.run
            run.attempt, run.plan = attempt, call.plan.id
            run.resources.extend([variable.resource for variable in variables])
            if profile:
                run.profile = True
            if report:
                run.report = True
                run.report_whole.extend(
                    variable.resource for variable in variables if records.wants_whole(variable)
                )
            if call.only_prepares:
                run.only_prepare = True
            values: list[Portable] = [] if call.only_prepares else [call.tensors[i] for i in share.tensors]
            if not call.claimed.writes and worker.link is not None and worker.link.shares_memory:
                # The client leaves its memory alone until it is answered, and a commit comes later.
                values = [*map(shared_memory.by_reference, values)]
            if upload := worker.send(message, values):
                call.uploads.append(upload)

    def _record(self, call: Call) -> None:
        call.reply = call.conclude()
        assert self.recorder is not None
        changes = [change for effect in call.effects for change in records.of_effect(effect)]
        changes += records.of_outcome((call.namespace, call.call_id), call.reply)
        self.recorder.write(changes, lambda error: self._perform(self._scheduler.recorded(call, error)))

    def _commit(self, call: Call, attempt: int) -> None:
        if call.reply is None:
            call.reply = call.conclude()
        assert call.claimed is not None
        for name, (done, _) in call.reports.items():
            if done.awaits_commit:
                self.cluster.workers[name].send(Message(commit=attempt))
        for effect in call.effects:
            effect.variable.edit_bytes = records.edit_bytes_after(effect)
            self.catalog.update(effect.variable, effect.info)
        self.outcomes.keep((call.namespace, call.call_id), call.reply, call.claimed.writes)
        self._end(call, call.reply)

    def _expire(self, call: Call) -> None:
        self._perform(
            self._scheduler.fail(
                call, Error(StatusCode.DEADLINE_EXCEEDED, "the call ran out of time, and had no effect")
            )
        )

    def _end(self, call: Call, answer: Reply | Error) -> None:
        self._by_id.pop((call.namespace, call.call_id), None)
        if call.timer is not None:
            call.timer.cancel()
        for upload in call.uploads:
            upload.cancel()
        self.preparer.let_go(call)
        if isinstance(answer, Error):
            # A traceback would keep the call's tensors alive in a cycle.
            answer = answer.with_traceback(None).at(function=call.function and call.function.name)
            answer.source = answer.source or _source(self.catalog.view(call.namespace).library, answer)
        call.answer.set_result(answer)
        if self.profiler.profiles:
            self.profiler.on_end(call)
        for observe in self.observers:
            observe(call, answer)

    def _on_outcome_dropped(self, key: Key) -> None:
        if self.recorder is not None:
            self.recorder.write_eventually(records.without_outcome(key))


def _internal(exception: BaseException) -> Error:
    return Error(StatusCode.INTERNAL, f"{type(exception).__name__}: {exception}")


def _source(library: Library, error: Error) -> str | None:
    """Where the user's code made the node that failed, if that came with the function."""
    entry = library.entries.get(error.function or "")
    frames = node_frames(entry.debug_info, error.function or "", error.node or "") if entry else []
    lines = [
        f'  File "{frame.file}", line {frame.line}, in {frame.function}\n    {frame.code}'.rstrip()
        for frame in frames
    ]
    return "\n".join(lines[-_SOURCE_FRAMES:]) or None
