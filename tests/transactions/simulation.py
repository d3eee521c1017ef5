"""The real core, planner and journal format, among fake workers and a fake disk, in a seeded order.

Whenever the core commits a request, the model runs it. The core's answers, and what the workers and the
journal hold at the end, must be the model's.
"""

import random
from collections import Counter, deque
from functools import partial

from fnmesh_protos.errors import Error, exhausted, invalid, unavailable
from fnmesh_protos.v1.mesh_pb2 import CancelResponse
from fnmesh_server import limits
from fnmesh_server.journal import records
from fnmesh_server.journal.recovery import recover
from fnmesh_server.planning.cache import PlanCache
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.outcomes import CallKey, Reply
from fnmesh_server.transactions import actions
from fnmesh_server.transactions.core import Core
from fnmesh_server.transactions.operations import Request, Reserve
from tests.transactions import model
from tests.transactions.fakes import FakeJournal, FakeWorker
from tests.transactions.model import LOST, NAMESPACE, WORKERS, Intent

_SEMANTIC_CODES = ("NOT_FOUND", "FAILED_PRECONDITION", "ALREADY_EXISTS", "DATA_LOSS")
_MAX_UNANSWERED = 12


class Simulation:
    def __init__(self, seed, is_durable):
        self._rng, self._is_durable = random.Random(seed), is_durable
        self._model, self._journal = model.Model(), FakeJournal()
        self._journal.write([write for change in model.registrations() for write in records.encode(change)])
        self._intents, self._cancelled = {}, set()
        self._waiters = {}  # the intent of each copy of a request that has yet to be answered
        self._now = 1.0
        self.counts, self.faults = Counter(), Counter()
        self._start_coordinator()

    def run(self, fault_count):
        faults = {
            self.cancel: 4,
            self.break_connection: 3,
            self.send_twice: 3,
            self.fail_op: 2,
            self.lose_peer: 2,
            self.lose_results: 1,
            self.fail_planning: 0.5,
            self.pass_time: 2,
            self.evict_plans: 0.5,
            self.crash_worker: 1.5,
            self.freeze_worker: 0.5,
            **({self.fill_disk: 1.5, self.crash_coordinator: 0.7} if self._is_durable else {}),
        }
        while self.faults.total() < fault_count:
            draw = self._rng.random()
            if draw < 0.04:
                (fault,) = self._rng.choices(list(faults), faults.values())
                self.faults[fault.__name__] += fault() is not False
            elif (draw < 0.15 and len(self._waiters) < _MAX_UNANSWERED) or not self._step():
                self._new_request()
            self._perform_actions()
        for _ in range(100_000):
            if not self._step():
                break
            self._perform_actions()
        self._check_the_end()

    def _step(self):
        """Makes one thing happen that is due, if there is any."""
        due = [partial(self._do, task) for task in self._tasks]
        due += [self._sync] if self._unsynced else []
        for name in WORKERS:
            if (worker := self._workers.get(name)) is None:
                due.append(partial(self._join, name))
            elif worker.is_frozen:
                due.append(self._tick)
            else:
                due += [partial(self._report, worker)] if worker.outbox else []
                if worker.has_crashed:
                    due.append(partial(self._core.lose_worker, name, "died"))
                    continue
                due += [worker.receive] if worker.inbox else []
                due += [partial(worker.compute, attempt) for attempt in worker.running]
        if due:
            self._rng.choice(due)()
        return bool(due)

    def _check_the_end(self):
        assert not self._waiters, "a request hangs"
        assert self._core.is_idle()
        assert not any(worker.prepared for worker in self._workers.values())
        held = {number: value for worker in self._workers.values() for number, value in worker.values.items()}
        found = {r.key.name: LOST if r.info.lost else held.pop(r.number) for r in self._catalog.resources()}
        assert (found, held) == (self._model.values, {})
        catalogs = [self._catalog]
        if self._is_durable:
            recovered = self._recovered()
            assert sorted(recovered.resources()) == sorted(self._catalog.resources())
            assert {r.key.name: self._stored(r.number) for r in recovered.resources()} == self._model.values
            assert recovered.stamps == self._catalog.stamps
            catalogs.append(recovered)
        for catalog in catalogs:
            assert (
                catalog.namespace(NAMESPACE).library.entry(model.COUNTED).count == self._model.registrations
            )

    # Faults. One that finds nothing to strike returns False, and is not counted.

    def cancel(self):
        def on_answer(reply):
            if CancelResponse.FromString(reply.response).cancelled:
                assert not (intent.has_effect and intent.id in self._model.results), "a cancel lied"
                self._cancelled.add(intent.id)
            else:
                assert intent.id in self._model.results

        if (waiter := self._any_waiter()) is None:
            return False
        intent = self._waiters[waiter]
        return self._core.cancel(_key(intent), on_answer)

    def break_connection(self):
        if (waiter := self._any_waiter()) is None:
            return False
        self._core.abandon(waiter)
        self._perform_actions()
        return self._send(self._waiters.pop(waiter))

    def send_twice(self):
        return (waiter := self._any_waiter()) is not None and self._send(self._waiters[waiter])

    def fail_op(self):
        return self._fail_attempt(invalid("an op failed"), retry=False)

    def lose_peer(self):
        return self._fail_attempt(unavailable("a peer was lost"), retry=True)

    def lose_results(self):
        reporting = [w for w in self._workers.values() if w.outbox and w.outbox[0][0].HasField("done")]
        if not reporting:
            return False
        message, _ = self._rng.choice(reporting).outbox.popleft()
        return self._core.attempt_failed(message.done.attempt, exhausted("there is no memory"))

    def fail_planning(self):
        if not self._builds:
            return False
        build, task = self._builds.popitem()
        del self._tasks[task]
        return self._core.computed(build, exhausted("there is no memory"))

    def pass_time(self):
        for _ in range(self._rng.choices([1, 3, limits.WORKER_WAIT_SECONDS + 1], [10, 5, 1])[0]):
            self._tick()

    def evict_plans(self):
        entries = self._catalog.namespace(NAMESPACE).library.entries.values()
        self._core.forget_plans({entry.identity for entry in entries})

    def crash_worker(self):
        return bool(self._workers) and setattr(
            self._rng.choice(list(self._workers.values())), "has_crashed", True
        )

    def freeze_worker(self):
        return bool(self._workers) and setattr(
            self._rng.choice(list(self._workers.values())), "is_frozen", True
        )

    def fill_disk(self):
        return bool(self._unsynced) and self._core.recorded(
            self._unsynced.popleft().call, exhausted("the disk is full")
        )

    def crash_coordinator(self):
        for record in list(self._unsynced)[: self._rng.randint(0, len(self._unsynced))]:
            self._store(record)
            self.counts["answered from the journal"] += 1
        unanswered, self._waiters = dict.fromkeys(self._waiters.values()), {}
        self._start_coordinator()
        for intent in unanswered:
            if intent.id not in self._cancelled:
                self._send(intent)

    def _any_waiter(self):
        waiters = [
            waiter for waiter, intent in self._waiters.items() if intent.kind not in ("move", "reserve")
        ]
        return self._rng.choice(waiters) if waiters else None

    def _fail_attempt(self, error, retry):
        running = [(worker, attempt) for worker in self._workers.values() for attempt in worker.running]
        if not running:
            return False
        worker, attempt = self._rng.choice(running)
        return worker.fail(attempt, error, retry)

    # Clients.

    def _new_request(self):
        intent = self._intents[len(self._intents) + 1] = Intent.random(
            self._rng, len(self._intents) + 1, self._model
        )
        self._send(intent)

    def _send(self, intent):
        def on_answer(answer):
            del self._waiters[on_answer]
            self.counts[answer.code.name if isinstance(answer, Error) else "OK"] += 1
            if isinstance(operation, Reserve):
                self._later(partial(self._core.abandon, on_answer))
            elif isinstance(answer, Error):
                # Another copy of the request may yet run, but none that this one waited for has.
                assert not (intent.has_effect and intent.id in self._model.results), (
                    "a failed call had an effect"
                )
            else:
                assert [int(result) for result in answer.results] == self._model.results[intent.id]

        operation = intent.operation(self._catalog)
        key = CallKey() if isinstance(operation, Reserve) else _key(intent)
        deadline = self._now + 2 if intent.kind == "call" and self._rng.random() < 0.2 else None
        if intent.kind in ("call", "read", "assign", "create", "delete") and not self._core.knows(key):
            self._in_line[intent] = None
        self._waiters[on_answer] = intent
        self._core.submit(Request(operation, key, deadline), on_answer)

    # The world around the core.

    def _recovered(self):
        catalog = Catalog()
        for change in recover(self._journal):
            catalog.apply(change)
        return catalog

    def _start_coordinator(self):
        self._catalog, membership = self._recovered(), Membership()
        for name in WORKERS:
            membership.add(name).is_supervised = True
        membership.restore([resource.info.device for resource in self._catalog.resources()], {})
        plans = PlanCache(membership)
        self._core = Core(
            self._catalog, membership, plans, is_durable=self._is_durable, clock=lambda: self._now
        )
        self._workers, self._wires, self._unsynced = {}, {}, deque()
        self._tasks, self._builds, self._timers, self._jobs, self._reloads = {}, {}, {}, {}, {}
        self._in_line = {}  # the calls in progress, in the order of their arrival

    def _perform_actions(self):
        while (action := self._core.next_action()) is not None:
            match action:
                case actions.Respond(waiter, answer):
                    waiter(answer)
                case actions.Send():
                    self._deliver(*action)
                case actions.Dispatch(call, orders):
                    self.counts["retried"] += call.tries > 1
                    assert call.tries <= limits.MAX_TRIES
                    for order in orders:
                        self._deliver(*order)
                case actions.Compute(build):
                    self._builds[build] = self._later(partial(self._build, build))
                case actions.Record():
                    self._unsynced.append(action)
                case actions.RecordLater(change):
                    self._journal.write(records.encode(change))
                case actions.SetTimer(call, seconds):
                    self._timers[call] = self._now + seconds
                case actions.Ended(call, answer):
                    self._timers.pop(call, None)
                    self._on_end(call, answer)
                case actions.StartJob(call):
                    self._start_job(call)
                case actions.StopJob(call):
                    self._core.abandon(self._jobs.pop(call))
                case actions.Reload(worker, numbers):
                    self._reloads[worker] = self._later(partial(self._reload, worker, numbers))
                case actions.Disconnect(worker):
                    self._disconnect(worker)

    def _later(self, task):
        self._tasks[task] = None
        return task

    def _do(self, task):
        del self._tasks[task]
        task()

    def _build(self, build):
        del self._builds[build]
        try:
            result = build.work()
        except Error as error:
            result = error
        self._core.computed(build, result)

    def _tick(self):
        self._now += 1
        self._core.tick({name for name, worker in self._workers.items() if not worker.is_frozen})
        for call in [call for call, due in self._timers.items() if due <= self._now]:
            self._core.expire(call)
        self._perform_actions()

    def _start_job(self, job):
        """A job takes a lock, commits one more registration, and ends."""

        def commit():
            if job in self._jobs:
                self._core.commit_job(
                    job, [model.one_more_registration(self._catalog)], Reply(), on_committed
                )

        def on_committed(answer):
            if not self._is_durable:
                self._commit(job)
            self._later(partial(finish, answer))

        def finish(answer):
            self._core.abandon(self._jobs.pop(job))
            self._core.finish_job(job, answer)

        self._jobs[job] = lambda _: self._later(commit)
        self._core.submit(Request(Reserve({"library": True})), self._jobs[job])

    def _on_end(self, call, answer):
        intent = self._intent_of(call)
        if isinstance(answer, Error):
            is_stale_move = intent.kind == "move" and answer.code.name == "NOT_FOUND"
            if answer.code.name in _SEMANTIC_CODES and not is_stale_move:
                assert answer.code.name in self._model.refusals(intent), answer
            assert answer.code.name != "INTERNAL", answer
        elif not call.attempt.is_recorded:
            self._commit(call)
        self._in_line.pop(intent, None)

    def _commit(self, call):
        intent = self._intent_of(call)
        assert not (intent.has_effect and intent.id in self._cancelled), "a cancelled call took effect"
        for earlier in self._in_line if intent in self._in_line else ():
            if earlier is intent:
                break
            assert not earlier.conflicts_with(intent), "a call overtook an earlier one"
        self._model.commit(intent)

    def _intent_of(self, call):
        return self._intents[int(call.request.key.call_id)]

    def _sync(self):
        record = self._unsynced.popleft()
        self._store(record)
        self._core.recorded(record.call, None)

    def _store(self, record):
        self._commit(record.call)
        self._journal.write([write for change in record.changes for write in records.encode(change)])

    def _stored(self, number):
        (record,) = self._journal.records(records.value_key(number))
        return records.unpack(record)[1][0]

    def _deliver(self, worker, message, values):
        if worker in self._workers:
            self._workers[worker].inbox.append((message, values))

    def _report(self, worker):
        self._core.report(worker.name, *worker.outbox.popleft())

    def _join(self, name):
        self._workers[name] = FakeWorker(name, self._wires)
        self._core.admit_worker(self._workers[name].join())

    def _reload(self, worker, numbers):
        self._workers[worker].values = {number: self._stored(number) for number in numbers}
        self._core.reloaded(worker)

    def _disconnect(self, worker):
        del self._workers[worker]
        self._tasks.pop(self._reloads.pop(worker, None), None)
        if not self._is_durable:
            self._model.values |= {resource.key.name: LOST for resource in self._catalog.resources_on(worker)}


def _key(intent):
    return CallKey(NAMESPACE, str(intent.id))
