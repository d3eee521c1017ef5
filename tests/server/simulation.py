"""The real scheduler, among model workers, a model journal and a network that a seed delays.

A variable's value is the list of the calls that wrote it. The one-at-a-time model applies each call at its
commit point, which lies between its submission and its answer; the call must have read what the model
then holds.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from fnmesh_protos.errors import exhausted, invalid, unavailable
from fnmesh_server import limits
from fnmesh_server.transactions.core import Abort, Commit, Dispatch, Prepare, Record, Refuse, Scheduler

WORKERS = ("w0", "w1", "w2")
VARIABLES = [(worker, index) for worker in WORKERS for index in range(2)]


@dataclass(eq=False)
class Call:
    id: int
    claims: dict
    has_claimed: bool = False
    tries: int = 0
    reads: dict = field(default_factory=dict)

    @property
    def workers(self):
        return sorted({worker for worker, _ in self.claims})

    @property
    def written(self):
        return [variable for variable, writes in self.claims.items() if writes]


class Worker:
    """One life of a worker. Messages keep their order in each direction."""

    def __init__(self, name, values):
        self.name = name
        self.values = {variable: value for variable, value in values.items() if variable[0] == name}
        self.crashed = False
        self.inbox, self.outbox = deque(), deque()
        self.running, self.prepared = {}, {}

    def receive(self):
        kind, attempt, call = self.inbox.popleft()
        if kind == "run":
            self.running[attempt] = call
        elif kind == "commit":
            self.values.update(self.prepared.pop(attempt, {}))
        else:
            self.running.pop(attempt, None)
            self.prepared.pop(attempt, None)

    def compute(self, rng):
        attempt = rng.choice(list(self.running))
        call = self.running.pop(attempt)
        reads = {variable: value for variable, value in self.values.items() if variable in call.claims}
        if rng.random() < 0.05:
            self.outbox.append((attempt, None))
        else:
            self.prepared[attempt] = {v: (*reads[v], call.id) for v in call.written if v in reads}
            self.outbox.append((attempt, reads))


class Simulation:
    def __init__(self, seed, durable):
        self._rng, self._durable = random.Random(seed), durable
        self._model = dict.fromkeys(VARIABLES, ())
        self._journal = dict(self._model)
        self._applied = set()
        self._unanswered = []
        self.counts = Counter()
        self._start_coordinator()

    def run(self, steps):
        faults = [self._cancel, self._crash_worker, self._pass_time]
        faults += [self._crash_coordinator] if self._durable else []
        for _ in range(steps):
            draw = self._rng.random()
            if draw < 0.02:
                self._rng.choices(faults, [6, 4, 2, 1][: len(faults)])[0]()
            elif draw < 0.12 or not self._step():
                self._new_call()
        for _ in range(1000 * steps):
            if not self._step():
                break
        assert not self._unanswered, "a call hangs"
        assert self._scheduler.is_idle()
        for worker in self._workers.values():
            assert not worker.prepared
            assert worker.values.items() <= self._model.items()

    def _step(self):
        """Makes one thing happen that is due, if there is any."""
        due = [(self._plan, call) for call in self._planning]
        if self._recording:
            due.append((self._sync,))
        for name in WORKERS:
            if (worker := self._workers.get(name)) is None:
                # A worker is reloaded only after the records that were being written.
                due += [] if any(name in call.workers for call in self._recording) else [(self._join, name)]
                continue
            if worker.outbox:
                due.append((self._report, worker))
            if worker.crashed:
                due.append((self._notice_death, name))
            else:
                due += [(worker.receive,)] if worker.inbox else []
                due += [(worker.compute, self._rng)] if worker.running else []
        if due:
            event, *args = self._rng.choice(due)
            event(*args)
        return bool(due)

    # Clients.

    def _claims(self):
        return {v: self._rng.random() < 0.5 for v in self._rng.sample(VARIABLES, self._rng.randint(1, 3))}

    def _new_call(self):
        self.counts["submitted"] += 1
        self._unanswered.append(Call(self.counts["submitted"], self._claims()))
        self._submit(self._unanswered[-1])

    def _submit(self, call):
        """Before a function is planned, its claims are a guess that may be too wide or too narrow."""
        call.has_claimed, call.tries = self._rng.random() < 0.6, 0
        guess = self._rng.choice([dict.fromkeys(call.claims, True), self._claims()])
        self._perform(self._scheduler.submit(call, call.claims if call.has_claimed else guess))

    def _cancel(self):
        if self._unanswered:
            self._perform(self._scheduler.fail(self._rng.choice(self._unanswered), invalid("cancelled")))

    # The coordinator.

    def _start_coordinator(self):
        self._scheduler = Scheduler(self._durable)
        self._workers, self._planning, self._recording = {}, [], deque()
        for name in WORKERS:
            self._scheduler.worker_down(name, "has not joined")

    def _crash_coordinator(self):
        for call in list(self._recording)[: self._rng.randint(0, len(self._recording))]:
            self._store(call)
            self._answer(call, "answered from the journal")
        self._start_coordinator()
        for call in self._unanswered.copy():
            self._submit(call)

    def _pass_time(self):
        for _ in range(self._rng.choice([1, limits.WORKER_WAIT_SECONDS + 1])):
            self._perform(self._scheduler.tick())

    def _plan(self, call):
        self._planning.remove(call)
        if not self._scheduler.is_preparing(call):
            return
        if call.has_claimed:
            self._perform(self._scheduler.planned(call, call.workers, bool(call.written)))
        else:
            call.has_claimed = True
            self._perform(self._scheduler.reclaim(call, call.claims))

    def _perform(self, actions):
        for action in actions:
            match action:
                case Prepare(call):
                    self._planning.append(call)
                case Dispatch(call, attempt):
                    call.reads, call.tries = {}, call.tries + 1
                    assert call in self._unanswered and call.tries <= limits.MAX_TRIES
                    assert all(name in self._workers for name in call.workers)
                    assert self._scheduler.oldest_attempt() <= attempt
                    self.counts["retried"] += call.tries > 1
                    self._send(call.workers, "run", attempt, call)
                case Abort(attempt, workers):
                    self._send(workers, "abort", attempt, None)
                case Record(call):
                    self._recording.append(call)
                case Commit(call, attempt):
                    if self._durable and call.written:
                        assert call.id in self._applied, "a write was acknowledged before it was synced"
                    else:
                        self._apply(call)
                    self._send(call.workers, "commit", attempt, None)
                    self._answer(call, "committed")
                case Refuse(call, error):
                    assert call.id not in self._applied and call not in self._recording
                    self._answer(call, error.code.name)

    def _answer(self, call, how):
        self._unanswered.remove(call)
        self.counts[how] += 1

    def _apply(self, call):
        assert call.reads == {v: self._model[v] for v in call.claims}, "no serial order gives this history"
        assert call.id not in self._applied
        self._applied.add(call.id)
        self._model.update({v: (*self._model[v], call.id) for v in call.written})

    # The journal.

    def _sync(self):
        call = self._recording.popleft()
        error = exhausted("the disk is full") if self._rng.random() < 0.05 else None
        if error is None:
            self._store(call)
        self._perform(self._scheduler.recorded(call, error))

    def _store(self, call):
        self._apply(call)
        self._journal.update({v: (*call.reads[v], call.id) for v in call.written})

    # The workers.

    def _send(self, names, *message):
        for name in names:
            if name in self._workers:
                self._workers[name].inbox.append(message)

    def _report(self, worker):
        attempt, reads = worker.outbox.popleft()
        if reads is None:
            retry = self._rng.random() < 0.5
            error = unavailable("a peer was lost") if retry else invalid("an op failed")
            self._perform(self._scheduler.failed(attempt, error, retry))
            return
        if (call := self._scheduler.call_of(attempt)) is not None:
            call.reads.update(reads)
        self._perform(self._scheduler.done(attempt, worker.name))

    def _crash_worker(self):
        if self._workers:
            self._rng.choice(list(self._workers.values())).crashed = True

    def _notice_death(self, name):
        del self._workers[name]
        if not self._durable:
            self._model.update({v: () for v in VARIABLES if v[0] == name})  # their users create them again
        self._perform(self._scheduler.worker_down(name, "died"))

    def _join(self, name):
        self._workers[name] = Worker(name, self._journal)
        self._perform(self._scheduler.worker_up(name))
