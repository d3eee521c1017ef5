"""The coordinator's state machine. It does no I/O: its methods are events, and `next_action` gives actions.

A call goes through the phases of `calls.Phase` in order, by two-phase commit. It takes all its locks at
once, is planned, and runs on its workers, which prepare their writes and report. Its changes then go to the
journal, if there is one, and only after that do the catalog and the workers apply them.

A call can fail in any phase before COMMITTING, and then has had no effect. If the mesh is durable, the loss
of a worker sends the calls that were running on it back to PLANNING.
"""

from collections import deque
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from grpc import StatusCode

from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.link_pb2 import Done, Join, Message
from fnmesh_protos.v1.mesh_pb2 import CancelResponse
from fnmesh_protos.values import Portable
from fnmesh_server import limits
from fnmesh_server.failures import as_error, with_source
from fnmesh_server.planning.cache import Build, PlanCache
from fnmesh_server.planning.planner import Plan
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import Change, DropOutcome, KeepOutcome, SetFunction
from fnmesh_server.state.membership import Member, Membership
from fnmesh_server.state.outcomes import CANCELLED, CallKey, Reply
from fnmesh_server.state.resources import new_id
from fnmesh_server.transactions import actions, attempts
from fnmesh_server.transactions.actions import Action, Respond, Send
from fnmesh_server.transactions.arrivals import Arrivals
from fnmesh_server.transactions.binding import Location, no_workers
from fnmesh_server.transactions.calls import Answer, Attempt, Call, Phase, Planned, Waiter
from fnmesh_server.transactions.locks import Locks
from fnmesh_server.transactions.operations import Goal, Job, Request, Reserve
from fnmesh_server.transactions.overlapping import AsynchronousSteps
from fnmesh_server.transactions.planning import CallPlanner, locks_its_binding
from fnmesh_server.transactions.quotas import MemoryQuotas


class Core:
    def __init__(
        self,
        catalog: Catalog,
        membership: Membership,
        plans: PlanCache,
        *,
        is_durable: bool,
        clock: Callable[[], float],
        quotas: MemoryQuotas | None = None,
    ) -> None:
        self._catalog = catalog
        self._membership = membership
        self._plans = plans
        self._is_durable = is_durable
        self._clock = clock
        self._quotas = quotas
        self._planner = CallPlanner(catalog, membership, plans)
        self._locks: Locks[Call] = Locks()
        self.is_locked, self.locked = self._locks.is_held, self._locks.held
        self._steps = AsynchronousSteps(self._locks, membership)
        self._arrivals = Arrivals(catalog, is_durable)
        self._actions: deque[Action] = deque()
        self._ready: deque[Call] = deque()  # calls that hold their locks, and may be able to go on
        self._calls: dict[Call, None] = {}  # in the order of their arrival
        self._by_key: dict[CallKey, Call] = {}
        self._by_waiter: dict[Waiter, Call] = {}
        self._by_attempt: dict[int, Call] = {}
        self._by_build: dict[Build[Any], list[Call]] = {}
        self._next_attempt = new_id() << 10  # it stamps values, so no other coordinator may have used it
        # What is on its way to the journal: the changes, the reply, and for a job, whom to tell.
        self._recording: dict[Call, tuple[Sequence[Change], Reply, Waiter]] = {}

    def next_action(self) -> Action | None:
        """Returns the next action, or None when there is nothing to do until another event."""
        while self._ready and not self._actions:
            if (call := self._ready.popleft()).phase is Phase.PLANNING:
                try:
                    self._advance(call)
                except Exception as exception:
                    self.fail(call, as_error(exception))
        if self._actions:
            return self._actions.popleft()
        return actions.Compute(self._plans.unstarted.pop(0)) if self._plans.unstarted else None

    # Questions, which change nothing.

    def knows(self, key: CallKey) -> bool:
        return key in self._by_key or key in self._catalog.outcomes

    def is_idle(self) -> bool:
        return not self._calls and not self._by_waiter and not self._by_attempt and self._locks.is_idle()

    def delays_others(self, reservation: Waiter) -> bool:
        return self._locks.is_awaited(self._by_waiter[reservation])

    def is_running_on(self, worker: str) -> bool:
        return any(worker in call.workers for call in self._by_attempt.values())

    # Events from clients.

    def submit(self, request: Request, waiter: Waiter) -> None:
        """Starts a call, unless one with its key is in progress or has an outcome."""
        key = request.key
        if key.call_id and self.join(key, waiter, request):
            return
        call = self._by_waiter[waiter] = Call(request, {waiter: request}, arrived_at=self._clock())
        self._calls[call] = None
        if key.call_id:
            self._by_key[key] = call
        try:
            claims = self._planner.start(call)
        except Exception as exception:
            self._locks.acquire(call, {})
            self._end(call, as_error(exception))
            return
        if request.deadline is not None:
            self._actions.append(actions.SetTimer(call, request.deadline - call.arrived_at))
        self._wake(self._locks.acquire(call, claims))
        if call.max_staleness and request.goal is Goal.RUN:
            self._steps.calls[call] = None
            self._begin_steps_early()

    def join(self, key: CallKey, waiter: Waiter, request: Request | None = None) -> bool:
        """Has a retry wait for the first request, or gives it the outcome. Returns False for a new key."""
        if (call := self._by_key.get(key)) is not None:
            call.waiters[waiter], self._by_waiter[waiter] = request, call
        elif (outcome := self._catalog.outcomes.find(key)) is not None:
            self._actions.append(Respond(waiter, outcome))
        else:
            return False
        return True

    def abandon(self, waiter: Waiter) -> None:
        """Forgets a waiter that has gone.

        A call that nobody waits for is undone, and runs anew if it is sent again.
        """
        if (call := self._by_waiter.pop(waiter, None)) is None:
            return
        request = call.waiters.pop(waiter)
        # A job may read from the stream of the request that started it, and so cannot go on without that.
        if not call.waiters or (request is call.request and isinstance(request.operation, Job)):
            self.fail(call, Error(*CANCELLED))

    def cancel(self, key: CallKey, waiter: Waiter) -> None:
        """Answers whether the request has had no effect. If so, any later copy of it is refused too."""
        call = self._by_key.get(key)
        if call is not None and call.phase is Phase.COMMITTING:
            call.cancellers = [*call.cancellers, waiter]
            return
        self._catalog.apply(KeepOutcome(key, CANCELLED, wrote=False))
        if call is not None:
            self.fail(call, Error(*CANCELLED))
        response = CancelResponse(cancelled=not self._catalog.outcomes.took_effect(key))
        self._actions.append(Respond(waiter, Reply(response.SerializeToString())))

    def forget_outcome(self, key: CallKey) -> None:
        """Drops the outcome of a request that will not be sent again."""
        if self._is_durable and self._catalog.outcomes.wrote(key):
            self._actions.append(actions.RecordLater(DropOutcome(key)))
        self._catalog.apply(DropOutcome(key))

    def forget_plans(self, owners: Container[Hashable]) -> None:
        """Drops the plans of functions that will not be called again."""
        self._plans.forget(owners)
        self._actions += self._planner.uninstall_unused(self._calls)

    # Events from jobs.

    def begin_commit(self, job: Call) -> None:
        """Protects a job from being stopped from now on. Raises CANCELLED if it has been stopped already."""
        if job.phase is Phase.ENDED:
            raise Error(*CANCELLED)
        job.phase = Phase.COMMITTING

    def commit_job(self, job: Call, changes: Sequence[Change], reply: Reply, waiter: Waiter) -> None:
        self.begin_commit(job)
        self._commit(job, changes, reply, wrote=True, is_recorded=self._is_durable, job_waiter=waiter)

    def finish_job(self, job: Call, error: Error) -> None:
        """Ends a job whose work has ended. The error is its answer, unless it has committed."""
        if job.phase is not Phase.ENDED:
            self._end(job, job.reply or error)

    # Events from workers.

    def admit_worker(self, join: Join) -> str:
        """Returns the name of a worker that has connected, or raises the reason why it may not join."""
        worker = self._membership.admit(join)
        self._actions += self._arrivals.on_join(worker, self._membership.connected(), self._recording)
        return worker.name

    def reloaded(self, worker: str) -> None:
        self._membership.mark_up(self._membership.workers[worker])
        self._wake(self._in_phase(Phase.AWAITING_WORKER))

    def report(self, worker: str, message: Message, values: list[Portable]) -> None:
        kind = message.WhichOneof("content")
        if kind == "done":
            self._on_done(worker, message.done, values)
        elif kind == "failed":
            failed = message.failed
            self.attempt_failed(failed.attempt, rpc.from_failure(failed.failure), failed.retry)
        elif kind == "heartbeat":
            self._membership.workers[worker].counters = message.heartbeat

    def attempt_failed(self, attempt: int, error: Error, retry: bool = False) -> None:
        if (call := self._by_attempt.get(attempt)) is None or call.phase is not Phase.RUNNING:
            return
        if retry and call.tries < limits.MAX_TRIES:
            self._abort_attempt(call)
            self._wake([call])
            return
        if retry:
            error.message += f"; the call was tried {call.tries} times, and had no effect"
        self.fail(call, error)

    def lose_worker(self, name: str, why: str) -> None:
        worker = self._membership.workers[name]
        self._membership.mark_down(worker)
        self._actions.append(actions.Disconnect(name, why))
        self._on_worker_gone(worker, why)

    def retire_worker(self, name: str) -> None:
        """Removes a worker that holds nothing and runs nothing."""
        worker = self._membership.workers[name]
        self._membership.remove(worker)
        self._on_worker_gone(worker, "was drained")

    # Events from the shell.

    def computed(self, build: Build[Any], result: Any) -> None:
        """Takes the result or the `Error` of a build's work, and resumes the calls that waited for it."""
        self._plans.finish(build, result)
        for call in self._by_build.pop(build, ()):
            if isinstance(result, Error):
                self.fail(call, result)
            else:
                self._ready.append(call)

    def recorded(self, call: Call, error: Error | None) -> None:
        changes, reply, job_waiter = self._recording.pop(call)
        # A job with no other changes, such as a save, has had its effect whether or not that is recorded.
        if error is None or (job_waiter is not None and all(isinstance(c, KeepOutcome) for c in changes)):
            self._apply(call, changes, reply, job_waiter)
        else:
            self._refuse_commit(call, error, job_waiter)
        self._actions += self._arrivals.on_recorded(call)

    def expire(self, call: Call) -> None:
        self.fail(call, Error(StatusCode.DEADLINE_EXCEEDED, "the call ran out of time, and had no effect"))

    def fail(self, call: Call, error: Error) -> None:
        """Undoes a call and answers it, unless it is committing or has ended."""
        if call.phase < Phase.COMMITTING:
            if call.phase is Phase.RUNNING and isinstance(call.request.operation, Job):
                self._actions.append(actions.StopJob(call))
            self._abort_attempt(call)
            self._end(call, error)

    def tick(self, heard_from: Container[str]) -> None:
        """Counts a second. Silence is counted in ticks, so a paused coordinator blames no worker."""
        oldest = Message(oldest_attempt=next(iter(self._by_attempt), self._next_attempt))
        for worker in self._membership.connected():
            worker.silent_seconds = 0 if worker.name in heard_from else worker.silent_seconds + 1
            self._actions.append(Send(worker.name, oldest))
            if worker.silent_seconds >= limits.SILENCE_SECONDS:
                self.lose_worker(worker.name, "stopped responding")
        for worker in self._membership.workers.values():
            worker.absent_seconds += not worker.is_up
            if worker.absent_seconds > limits.WORKER_WAIT_SECONDS:
                for call in self._in_phase(Phase.AWAITING_WORKER, worker.name):
                    error = unavailable(
                        f"the worker has been away for over {limits.WORKER_WAIT_SECONDS} seconds"
                    )
                    self.fail(call, error.at(worker=worker.name))
        for key in self._catalog.outcomes.tick():
            self.forget_outcome(key)
        self._actions += self._planner.uninstall_unused(self._calls)

    # The steps of a call.

    def _wake(self, calls: list[Call]) -> None:
        for call in calls:
            if call.attempt is None or not self._give_turn(call, call.attempt):
                call.phase = Phase.PLANNING if self._locks.holds(call) else Phase.QUEUED
                self._ready.append(call)

    def _begin_steps_early(self) -> None:
        for call in self._steps.may_begin():
            location = self._planner.locate_if_ready(call)
            if location is not None and location.plan.result is not None:
                self._dispatch(call, location, is_early=True)

    def _give_turn(self, call: Call, attempt: Attempt) -> bool:
        """Lets a step that began early do its update, unless its variables have moved since."""
        if self._planner.locate_if_ready(call) != attempt.location:
            self._abort_attempt(call)
            return False
        call.locked_at = call.dispatched_at
        self._actions += (Send(name, Message(turn=attempt.number)) for name in attempt.plan.parts)
        return True

    def _advance(self, call: Call) -> None:
        """Takes a call that holds its locks as far as it can go without waiting."""
        request, now = call.request, self._clock()
        call.locked_at = call.locked_at or now
        if isinstance(request.operation, Reserve | Job):
            call.phase = Phase.RUNNING
            is_job = isinstance(request.operation, Job)
            self._actions.append(
                actions.StartJob(call) if is_job else Respond(next(iter(call.waiters)), Reply())
            )
            return
        if request.deadline is not None and now >= request.deadline:
            self.expire(call)
            return
        if not self._membership.kernels:
            # Nothing can be planned until a worker has said which kernels there are.
            if not self._membership.topology.devices or request.goal < Goal.PREPARE:
                raise no_workers()
            call.phase, call.workers = Phase.AWAITING_WORKER, list(self._membership.workers)
            return
        if call.binding is None:
            if (build := self._planner.bind(call)) is not None:
                self._await(call, build)
                return
            if locks_its_binding(call) and not self._narrow_locks(call):
                return
        call.gradient_worker, call.staleness = None, 0
        location = None if request.goal is Goal.PROGRAM else self._planner.locate(call)
        if location is not None and location.plan.result is None:
            self._await(call, location.plan)
            return
        if location is not None and location.plan.result is not None and request.goal is Goal.INSTALL:
            self._install(location.plan.result)
        if location is None or request.goal < Goal.PREPARE:
            self._end(call, call.planned(location))
            return
        self._dispatch(call, location)

    def _await(self, call: Call, build: Build[Any]) -> None:
        if build.error is not None:
            raise build.error
        self._by_build.setdefault(build, []).append(call)

    def _narrow_locks(self, call: Call) -> bool:
        """Gives up the locks that a call turns out not to need. One that needs more queues again."""
        assert call.binding is not None
        if self._locks.covers(call, call.binding.claims):
            self._wake(self._locks.narrow(call, call.binding.claims))
            return True
        call.phase = Phase.QUEUED
        self._wake([*self._locks.release(call), *self._locks.acquire(call, call.binding.claims)])
        return False

    def _install(self, plan: Plan) -> None:
        for name, part in plan.parts.items():
            if self._membership.are_up([name]) and plan.id not in (
                known := self._membership.workers[name].plans
            ):
                known.add(plan.id)
                self._actions.append(Send(name, part.install))

    def _dispatch(self, call: Call, location: Location, is_early: bool = False) -> None:
        plan = location.plan.result
        assert plan is not None and call.binding is not None
        call.workers = attempts.workers_of(plan, location)
        if not self._membership.are_up(call.workers):
            call.phase = Phase.QUEUED if is_early else Phase.AWAITING_WORKER
            return
        self._install(plan)
        is_recorded = self._is_durable and call.binding.writes_state and call.request.goal is Goal.RUN
        attempt = call.attempt = Attempt(self._next_attempt, plan, location, is_recorded, is_early)
        self._by_attempt[attempt.number] = call
        self._next_attempt += 1
        call.phase, call.tries, call.dispatched_at = Phase.RUNNING, call.tries + 1, self._clock()
        orders = list(attempts.orders(call, attempt, self._catalog))
        self._actions += attempts.pin(attempt, orders) if is_early else ()
        self._actions.append(actions.Dispatch(call, orders))

    def _on_done(self, worker: str, done: Done, values: list[Portable]) -> None:
        if (call := self._by_attempt.get(done.attempt)) is None or call.phase is not Phase.RUNNING:
            return
        attempt, program = call.attempt, call.built_program
        assert attempt is not None
        attempt.reports[worker] = done, values
        if len(attempt.reports) < len(call.workers):
            return
        call.reported_at = self._clock()
        try:
            changes, reply = attempts.conclude(call, attempt, program, self._catalog)
        except Exception as exception:
            self.fail(call, as_error(exception))
            return
        call.phase = Phase.COMMITTING
        self._commit(call, changes, reply, program.writes, attempt.is_recorded)

    def _commit(
        self,
        call: Call,
        changes: Sequence[Change],
        reply: Reply,
        wrote: bool,
        is_recorded: bool,
        job_waiter: Waiter = None,
    ) -> None:
        if call.request.key.call_id:
            changes = [*changes, KeepOutcome(call.request.key, reply, wrote)]
        if self._quotas and (error := self._quotas.refusal(call, changes, self._recording.values())):
            self._refuse_commit(call, error, job_waiter)
        elif is_recorded and changes:
            self._recording[call] = changes, reply, job_waiter
            self._actions.append(actions.Record(call, changes))
        else:
            self._apply(call, changes, reply, job_waiter)

    def _refuse_commit(self, call: Call, error: Error, job_waiter: Waiter) -> None:
        if job_waiter is not None:
            self._actions.append(Respond(job_waiter, error))
        else:
            self._abort_attempt(call)
            self._end(call, error)

    def _apply(self, call: Call, changes: Sequence[Change], reply: Reply, job_waiter: Waiter) -> None:
        """Gives the changes of a committed call to the catalog and the workers. A job goes on afterwards."""
        for change in changes:
            self._catalog.apply(change)
        call.reply = reply
        if job_waiter is not None:
            removed = {c.entry.identity for c in changes if isinstance(c, SetFunction) and not c.entry.count}
            if removed:
                self.forget_plans(removed)
            self._actions.append(Respond(job_waiter, reply))
            return
        assert call.attempt is not None
        for name, (done, _) in call.attempt.reports.items():
            if done.awaits_commit:
                self._actions.append(Send(name, Message(commit=call.attempt.number)))
        del self._by_attempt[call.attempt.number]
        self._end(call, reply)

    def _abort_attempt(self, call: Call) -> None:
        if call.attempt is not None:
            self._actions += (Send(name, Message(abort=call.attempt.number)) for name in call.workers)
            del self._by_attempt[call.attempt.number]
            call.attempt = None

    def _end(self, call: Call, answer: Answer) -> None:
        call.phase, request = Phase.ENDED, call.request
        del self._calls[call]
        self._by_key.pop(request.key, None)
        if isinstance(answer, Error):
            library = self._catalog.namespace(request.key.namespace).library
            answer = with_source(answer.at(function=call.function or None), library)
        if not isinstance(request.operation, Reserve | Job) and request.goal >= Goal.PREPARE:
            assert not isinstance(answer, Planned)
            self._actions.append(actions.Ended(call, answer))
        self._wake(self._locks.release(call))
        if call in self._steps.calls:
            self._steps.end(call)
        if self._steps.calls:
            self._begin_steps_early()
        for waiter in call.cancellers:
            self.cancel(request.key, waiter)
        for waiter, own in call.waiters.items():
            del self._by_waiter[waiter]
            if own is not None and own is not request and isinstance(own.operation, Job):
                self.submit(own, waiter)  # it finds the outcome, or else tries for itself
            else:
                self._actions.append(Respond(waiter, answer))

    # What follows from a change among the workers.

    def _in_phase(self, phase: Phase, worker: str = "") -> list[Call]:
        return [
            call for call in self._calls if call.phase is phase and (not worker or worker in call.workers)
        ]

    def _on_worker_gone(self, worker: Member, why: str) -> None:
        self._arrivals.on_gone(worker.name)
        # A waiting call looks again, since its variables may just have been lost.
        self._wake(self._in_phase(Phase.AWAITING_WORKER, worker.name))
        for call in self._in_phase(Phase.RUNNING, worker.name):
            if (attempt := call.attempt) is not None:
                error = unavailable(f"the worker {why} during the call").at(worker=worker.name)
                may_survive = self._is_durable or attempt.is_early or bool(attempt.location.copies)
                self.attempt_failed(attempt.number, error, retry=may_survive and not call.has_fallback)
