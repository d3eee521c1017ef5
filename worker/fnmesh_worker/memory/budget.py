"""The memory that a worker's calls share. Each asks before it allocates, and then goes on, waits or fails.

The budget does not follow each tensor. What has been filled shows in the process's resident size, so it
only has to add what calls have been granted and may not have filled yet.
"""

import gc
import os
import re
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from fnmesh_protos import buffers, machine
from fnmesh_protos.errors import Error, exhausted
from fnmesh_protos.transport import shared_memory
from fnmesh_worker import inline_budget

# What the process may take beyond `--memory`, so that a worker that is full of variables can still compute,
# and so that a value which arrives in shared memory can be copied out of it.
ALLOWANCE = shared_memory.MAX_BYTES
# What is left free in a cgroup, for what no call asks for, such as compiling.
CGROUP_MARGIN = 256 << 20
MAX_WAIT_SECONDS = 60
# A stage asks only when its allocations add up to this.
_UNASKED_BYTES = 4 << 20
_POLL_SECONDS = 0.02
_RESIDENT = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+) kB")


@dataclass(eq=False)
class Claim:
    """What one running stage has asked for. Within its `with` block, `reserve` draws on its budget."""

    budget: "Budget"
    check_stopped: Callable[[], None]
    unasked: int = 0
    granted: int = 0  # at its latest request. It has filled what it got before.
    total: int = 0  # over all its requests
    is_waiting: bool = False
    refusal: Error | None = None  # its latest, for code that can only raise MemoryError

    def __enter__(self) -> None:
        self._token = CLAIM.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        CLAIM.reset(self._token)
        if self.total:
            self.budget.release(self)
        if isinstance(error, MemoryError) and self.refusal is not None:
            raise self.refusal from None


CLAIM: ContextVar[Claim | None] = ContextVar("claim", default=None)


def reserve(size: float) -> None:
    """Returns once the running stage may allocate so many bytes, or raises RESOURCE_EXHAUSTED."""
    if (claim := CLAIM.get()) is not None:
        claim.unasked += int(size)
        if claim.unasked >= _UNASKED_BYTES:
            claim.unasked = 0
            claim.budget.grant(claim, max(int(size), _UNASKED_BYTES))


def current() -> "Budget | None":
    return claim.budget if (claim := CLAIM.get()) is not None else None


class Budget:
    def __init__(self, limit: int) -> None:
        """`limit` is the worker's `--memory`, or 0 for none."""
        self._given = limit
        self._status = os.open("/proc/self/status", os.O_RDONLY)  # kept, as descriptors may run out
        self._most = machine.memory() - CGROUP_MARGIN
        self._changed = threading.Condition()
        self._claims: set[Claim] = set()  # those that have been granted something, or wait
        self.is_bounded = bool(limit) or machine.memory() < machine.physical_memory()
        self.note_idle(stored=0)
        # The most that the variables, or one computation, may take.
        self.limit = limit or max(self._most - self._resident() - ALLOWANCE, ALLOWANCE)

    def note_idle(self, stored: int) -> None:
        """Measures the process without its calls and variables. Compiled code makes that grow."""
        idle = max(self._resident() - stored, 0)
        self._ceiling = min(idle + self._given + ALLOWANCE, self._most) if self._given else self._most

    def release(self, claim: Claim) -> None:
        with self._changed:
            self._claims.discard(claim)
            self._changed.notify_all()

    def has_room(self, size: int) -> bool:
        """Returns whether so many bytes fit now. It is for the event loop, which cannot wait."""
        return size < _UNASKED_BYTES or self._free(size) >= size

    def grant(self, claim: Claim, size: int) -> None:
        deadline, has_collected = time.monotonic() + MAX_WAIT_SECONDS, False
        with self._changed:
            claim.granted, claim.total = 0, claim.total + size
            self._claims.add(claim)
            try:
                while size > (free := self._free(size + (others := self._granted())) - others):
                    inline_budget.require()
                    claim.is_waiting = True
                    is_hopeless = size > self._ceiling or time.monotonic() > deadline
                    if is_hopeless or (self._must_give_way(claim) and has_collected):
                        claim.refusal = self._refusal(size, free)
                        raise claim.refusal
                    if self._must_give_way(claim):
                        has_collected = True
                        gc.collect()  # the tracebacks of failed calls hold their tensors in cycles
                    else:
                        self._changed.wait(_POLL_SECONDS)
                        claim.check_stopped()
            finally:
                claim.is_waiting = False
            claim.granted = size

    def _granted(self) -> int:
        return sum(claim.granted for claim in self._claims)

    def _must_give_way(self, claim: Claim) -> bool:
        """If all stages wait for each other, the one that has asked for most fails."""
        return all(other.is_waiting and other.total <= claim.total for other in self._claims)

    def _free(self, wanted: int) -> int:
        if (free := self._ceiling - self._resident()) >= wanted:
            return free
        shared_memory.release_unused()
        buffers.release_freed_memory()
        return self._ceiling - self._resident()

    def _resident(self) -> int:
        """Returns the bytes that the process holds, without the files that it has mapped."""
        return 1024 * sum(map(int, _RESIDENT.findall(os.pread(self._status, 4096, 0))))

    def _refusal(self, size: int, free: int) -> Error:
        cure = "raise --memory" if self._given else "give the worker more memory"
        return exhausted(
            f"the call needs {size:,} more bytes, and the worker has {max(free, 0):,} free; "
            f"use smaller batches, delete variables, or {cure}"
        )
