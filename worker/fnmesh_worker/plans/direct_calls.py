"""Runs the calls that front ends send straight to the worker.

They are calls of models that only read, so they need no locks and no commit. A call takes its resources'
values as it starts, and keeps them even if the model is unloaded meanwhile.
"""

from collections.abc import Callable

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.link import Link
from fnmesh_protos.v1.link_pb2 import Done, Failed, Message, Run
from fnmesh_protos.values import Portable
from fnmesh_worker.failures import as_error
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.plans.runner import Runner


class DirectCalls:
    def __init__(
        self, runner: Runner, new_attempt: Callable[[int], Attempt], on_busy: Callable[[bool], None]
    ) -> None:
        """`on_busy` is told of each call, and of whether it has left garbage behind."""
        self.running = 0
        self._runner = runner
        self._new_attempt = new_attempt
        self._on_busy = on_busy
        self._attempts: dict[Link, dict[int, Attempt]] = {}  # each front end numbers its own

    def on_message(self, link: Link, message: Message, values: list[Portable]) -> None:
        if message.HasField("abort"):
            self._stop(link, message.abort)
            return
        order = message.run
        if not self._runner.can_run(order):
            link.send(Message(failed=Failed(attempt=order.attempt, retry=True)))
            return
        attempt = self._attempts.setdefault(link, {})[order.attempt] = self._new_attempt(order.attempt)
        self.running += 1
        self._on_busy(False)
        attempt.drive(self._run(link, attempt, order, values))

    def on_values_lost(self, link: Link, message: Message, error: Error) -> None:
        link.send(Message(failed=Failed(attempt=message.run.attempt, failure=rpc.to_failure(error))))

    def on_close(self, link: Link) -> None:
        for number in list(self._attempts.get(link, ())):
            self._stop(link, number)
        self._attempts.pop(link, None)

    async def _run(self, link: Link, attempt: Attempt, order: Run, tensors: list[Portable]) -> None:
        try:
            results = (await self._runner.run(attempt, order, tensors)).results
            others = self.running - len(self._attempts[link])
            link.send(Message(done=Done(attempt=attempt.number, other_calls=others)), results)
        except Exception as exception:
            failure = rpc.to_failure(as_error(exception))
            link.send(Message(failed=Failed(attempt=attempt.number, failure=failure)))
            self._on_busy(True)
        del self._attempts[link][attempt.number]
        self.running -= 1

    def _stop(self, link: Link, number: int) -> None:
        if attempt := self._attempts.get(link, {}).pop(number, None):
            self.running -= 1
            attempt.stop()
            self._on_busy(True)
