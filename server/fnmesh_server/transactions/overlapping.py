"""Decides when an asynchronous step begins, and on which worker.

It queues for its locks as any call does, and begins once few enough steps are ahead of it. Those are the only
writes that can come between its gradient and its update, which bounds its staleness.
"""

from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from fnmesh_server.planning.planner import Program
from fnmesh_server.state.membership import Membership
from fnmesh_server.transactions.binding import Binding
from fnmesh_server.transactions.calls import Call, Phase
from fnmesh_server.transactions.locks import Locks

# A step that is quicker than this runs beside its variables, as sending them elsewhere would cost more.
_SPREAD_SECONDS = 0.02
# The first steps include compilation, so they say nothing about that.
_MIN_TIMED_STEPS = 4


class AsynchronousSteps:
    def __init__(self, locks: Locks[Call], membership: Membership) -> None:
        self.calls: dict[Call, None] = {}  # those in progress, in the order of their arrival
        self._locks = locks
        self._membership = membership
        self._timings: WeakKeyDictionary[Program, tuple[int, float]] = WeakKeyDictionary()  # count, least

    def may_begin(self) -> Iterator[Call]:
        """Yields the queued steps that may begin now, with their staleness and their worker filled in."""
        # Later steps with the same binding queue for the same locks, so they are further behind.
        held_up: set[Binding | None] = {None}
        for call in list(self.calls):
            if call.binding in held_up or call.phase is not Phase.QUEUED or not call.built_program.writes:
                continue
            ahead = self._locks.ahead_of(call, call.max_staleness)
            # A write that is no step, such as a restore, must be seen by the gradient of every later step.
            if len(ahead) <= call.max_staleness and all(other in self.calls for other in ahead):
                call.staleness, call.gradient_worker = len(ahead), self._choose_worker(call)
                yield call
            else:
                held_up.add(call.binding)

    def end(self, call: Call) -> None:
        del self.calls[call]
        if call.reply is not None:
            count, least = self._timings.get(call.built_program, (0, float("inf")))
            self._timings[call.built_program] = count + 1, min(least, call.reported_at - call.dispatched_at)

    def _choose_worker(self, call: Call) -> str:
        count, least = self._timings.get(call.built_program, (0, 0))
        if count < _MIN_TIMED_STEPS or least < _SPREAD_SECONDS:
            return ""
        running = [other for other in self.calls if other.phase is Phase.RUNNING]
        load = Counter(
            name
            for other in running
            for name in ([other.gradient_worker] if other.gradient_worker else other.workers)
        )
        idle = (
            name for name, worker in self._membership.workers.items() if worker.is_up and not worker.draining
        )
        return min(idle, key=load.__getitem__, default="")
