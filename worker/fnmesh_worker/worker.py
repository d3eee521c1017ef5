"""A worker's side of the link to the coordinator: it installs plans, and runs, commits or aborts attempts."""

import asyncio
import functools
import gc
import sys
import time

from fnmesh_protos import buffers
from fnmesh_protos.errors import Error
from fnmesh_protos.transport import link_versions, rpc
from fnmesh_protos.transport.link import Link, Security
from fnmesh_protos.v1.link_pb2 import Failed, Lacking, Message, Run, Spans, Transfer, Welcome
from fnmesh_protos.values import Portable
from fnmesh_worker.counters import TOTALS
from fnmesh_worker.failures import as_error
from fnmesh_worker.plans.attempt import Attempt, PeerLostError, peer_lost, when_sent
from fnmesh_worker.plans.direct_calls import DirectCalls
from fnmesh_worker.plans.peers import Peers
from fnmesh_worker.plans.retained import Retained
from fnmesh_worker.plans.runner import Outcome, Runner
from fnmesh_worker.plans.tensor_port import TensorPort
from fnmesh_worker.plans.worker_plan import WorkerPlan
from fnmesh_worker.profile import Profile
from fnmesh_worker.store import describe
from fnmesh_worker.threads import on_thread
from fnmesh_worker.values import opaque

_HEARTBEAT_SECONDS = 1
# If a peer has died, the coordinator should learn it first hand, and so give the better error.
_PEER_GRACE_SECONDS = 0.5


class Worker:
    """The worker as one coordinator knows it. Only what is `Retained` passes on to the next."""

    def __init__(self, security: Security, coordinator_host: str, retained: Retained) -> None:
        self.name = ""
        self.is_retired = False
        # Ends with None when the link closes, or with the coordinator's refusal.
        self.ended: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self.lease_renewed_at = time.monotonic()
        self._retained, self._kept_plans = retained, retained.plans
        self._budget, self._store = retained.budget, retained.store
        self._runner = Runner(self._store)
        self._direct = DirectCalls(self._runner, self._new_attempt, self._on_busy)
        self.peers = Peers(
            security,
            coordinator_host,
            self._on_transfer,
            self.on_values_lost,
            self._on_peer_lost,
            self._direct,
        )
        self.tensor_port = TensorPort(self.has_room)
        self._attempts: dict[int, Attempt] = {}
        # Messages may overtake each other, so some arrive for attempts that are over.
        self._over: set[int] = set()
        self._oldest = 0
        self._was_busy = self._holds_garbage = False
        self._link: Link

    async def send_heartbeats(self, link: Link) -> None:
        """Tells the coordinator that the worker is alive, and gives memory back in a quiet second."""
        idle_for = 0
        while not link.closed:
            link.send(Message(heartbeat=TOTALS.read()))
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            self._was_busy |= bool(self.tensor_port.batches)
            self.tensor_port.tick()
            if self._kept_plans is not None and self._kept_plans.drop_unwanted(self._store.has_all):
                self._on_busy(leaves_garbage=True)
            idle_for = 0 if self._was_busy else idle_for + 1
            self._was_busy = False
            if idle_for == 1:
                self._tidy()

    def detach(self) -> None:
        """Stops the work of a coordinator that has gone. Front ends are still served."""
        for attempt in self._attempts.values():
            attempt.stop()
            if attempt.prepared is not None:
                self._retained.undecided.append(attempt.prepared)
        self._attempts, self._oldest = {}, sys.maxsize
        self.peers.close()
        self.tensor_port.close()

    def close(self) -> None:
        """Hands its plans on, after which it refuses the calls of the old coordinator's front ends."""
        if self._kept_plans is not None:
            self._kept_plans.keep(self._runner.plans)
        self._runner.plans.clear()

    def _tidy(self) -> None:
        if self._holds_garbage:
            gc.collect()
            self._holds_garbage = False
        buffers.release_freed_memory()
        if not self._attempts and not self._direct.running:
            self._budget.note_idle(self._store.used)

    def has_room(self, size: int) -> bool:
        """Returns whether a link may allocate so much. Variables are reloaded before any plan comes."""
        return not self._runner.plans or self._budget.has_room(size)

    def on_message(self, link: Link, message: Message, values: list[Portable]) -> None:
        self._link = link
        match message.WhichOneof("content"):
            case "run":
                self._start(message.run, values)
            case "commit":
                self._commit(message.commit)
            case "abort":
                self._abort(message.abort)
                self.tensor_port.discard_results(message.abort)
            case "pin":
                if attempt := self._attempt(message.pin.attempt):
                    attempt.pinned = self._store.pin(message.pin.resources)
            case "turn":
                if attempt := self._attempts.get(message.turn):
                    attempt.take_turn()
            case "expect":
                self.tensor_port.expect(message.expect)
            case "discard":
                self.tensor_port.discard(message.discard)
            case "install":
                if self._kept_plans is not None:
                    self._kept_plans.on_install(message.install)
                self._runner.plans[message.install.plan] = on_thread(WorkerPlan, message.install)
            case "forget":
                if self._kept_plans is not None:
                    self._kept_plans.on_forget(message.forget)
                self._runner.plans.pop(message.forget, None)
                self._was_busy = self._holds_garbage = True
            case "oldest_attempt":
                self._forget_before(message.oldest_attempt)
            case "restore":
                self._was_busy = True
                restore = message.restore
                self._store.restore(restore.resource, values[0], restore.edits, restore.stamp)
                link.send(Message(restored=restore.resource))
            case "keep":
                self._on_busy(leaves_garbage=True)
                link.send(Message(lacking=Lacking(resources=self._retained.reconcile(message.keep.stamps))))
            case "lease_renewed":
                self.lease_renewed_at = time.monotonic()
            case "peers":
                self.peers.update(message.peers.addresses)
            case "welcome":
                self._on_welcome(link, message.welcome)
            case "retire":
                self.is_retired = True
                link.finish()
            case "refusal":
                self.ended.set_result(rpc.from_failure(message.refusal))

    def on_values_lost(self, link: Link, message: Message, error: Error) -> None:
        if message.HasField("restore"):
            link.close()  # it must not come up without one of its variables
        elif attempt := self._attempt(message.run.attempt or message.transfer.attempt):
            self._fail(attempt, error)

    def on_close(self, link: Link) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def _on_welcome(self, link: Link, welcome: Welcome) -> None:
        """A coordinator of the link's first version checks nothing, so the worker does too."""
        try:
            link_versions.check(coordinator=welcome.link, worker=link_versions.OWN)
        except Error as error:
            self.ended.set_result(error)
            link.close()
        self.name = welcome.name

    def _attempt(self, number: int) -> Attempt | None:
        if number < self._oldest or number in self._over:
            return None
        if number not in self._attempts:
            self._attempts[number] = self._new_attempt(number)
        return self._attempts[number]

    def _new_attempt(self, number: int) -> Attempt:
        return Attempt(number, self.name, self.peers, self._budget)

    def _on_busy(self, leaves_garbage: bool) -> None:
        self._was_busy, self._holds_garbage = True, self._holds_garbage or leaves_garbage

    def _on_transfer(self, transfer: Transfer, values: list[Portable]) -> None:
        if attempt := self._attempt(transfer.attempt):
            for channel, sequence, value in zip(transfer.channels, transfer.sequences, values):
                attempt.deliver(channel, sequence, opaque.from_portable(value))

    def _on_peer_lost(self, worker: str) -> None:
        """Tensors that were on their way are gone, and whoever waits for them would wait for ever."""
        for attempt in self._attempts.values():
            if worker in attempt.sent_to:
                self._fail(attempt, peer_lost(worker))

    def _start(self, order: Run, tensors: list[Portable]) -> None:
        self._was_busy = True
        if self._kept_plans is not None:
            self._kept_plans.on_run(order, self._runner.plans)
        if attempt := self._attempt(order.attempt):
            if order.profile:
                attempt.control.profile = Profile(attempt.number)
            if order.pins:
                attempt.pinned = self._store.pin(order.pins)
            attempt.drive(self._run(attempt, order, tensors))
        elif order.profile:
            self._link.send(Message(spans=Spans(attempt=order.attempt)))

    async def _run(self, attempt: Attempt, order: Run, tensors: list[Portable]) -> None:
        try:
            outcome = await self._runner.run(attempt, order, [*map(self.tensor_port.resolve, tensors)])
            if order.stages_results and self.tensor_port.number:
                outcome.results[:] = self.tensor_port.keep(attempt.number, outcome.results)
            self._finish(attempt, order, outcome)
        except Exception as exception:
            self._fail(attempt, as_error(exception))

    def _finish(self, attempt: Attempt, order: Run, outcome: Outcome) -> None:
        values, reported, reports, states, began = outcome
        message = Message()
        done = message.done
        done.attempt = attempt.number
        if states:
            attempt.prepared = prepared = self._store.prepare(states, order.stamp or order.attempt)
            if not (order.send_writes or order.HasField("copying")):
                reported = list(prepared.reshaped)
            for resource in reported:
                describe(done.writes.add(resource=resource), states[resource], prepared.sizes[resource])
            for write, (value, is_edits) in zip(done.writes, reports):
                write.edits = is_edits
                values.append(value)
            if profile := attempt.control.profile:
                profile.add("commit", "prepare the writes", began)
        done.awaits_commit = bool(states or attempt.sent_to)
        streaming = self._link.send(message, values)
        if not done.awaits_commit:
            self._attempts.pop(attempt.number, None)
            if attempt.control.profile:
                when_sent(streaming, lambda: self._send_spans(attempt))
        elif streaming:
            attempt.own(streaming)

    def _send_spans(self, attempt: Attempt) -> None:
        if profile := attempt.control.profile:
            self._link.send(Message(spans=profile.spans()))

    def _fail(self, attempt: Attempt, error: Error) -> None:
        retry = isinstance(error, PeerLostError)
        failed = Failed(
            attempt=attempt.number, failure=rpc.to_failure(error.at(worker=self.name)), retry=retry
        )
        report = functools.partial(self._link.send, Message(failed=failed))
        asyncio.get_running_loop().call_later(_PEER_GRACE_SECONDS if retry else 0, report)

    def _commit(self, number: int) -> None:
        attempt = self._attempts.pop(number, None)
        if attempt is None:
            return
        if attempt.prepared is not None:
            began = time.perf_counter()
            self._store.commit(attempt.prepared)
            if profile := attempt.control.profile:
                profile.add("commit", "commit the writes", began)
            if any(state is opaque.MISSING for state in attempt.prepared.states.values()):
                attempt.prepared = None
                asyncio.get_running_loop().call_soon(buffers.release_freed_memory)
        self._send_spans(attempt)

    def _abort(self, number: int) -> None:
        self._over.add(number)
        if attempt := self._attempts.pop(number, None):
            attempt.stop()
            self._was_busy = self._holds_garbage = True  # tracebacks hold its tensors in cycles
            if attempt.prepared is not None:
                self._store.abort(attempt.prepared)
            self._send_spans(attempt)

    def _forget_before(self, oldest: int) -> None:
        self._oldest = oldest
        for number in [number for number in self._attempts if number < oldest]:
            self._abort(number)
        self._over = {number for number in self._over if number >= oldest}
