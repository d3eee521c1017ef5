"""The coordinator's links to its workers. It reports what arrives on them to the core."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

from fnmesh_protos import buffers, machine
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import link as links
from fnmesh_protos.transport import rpc, shared_memory
from fnmesh_protos.transport.link import Link, Security
from fnmesh_protos.v1.link_pb2 import Join, Keep, Message, Restore, Spans
from fnmesh_protos.values import Portable
from fnmesh_server import limits
from fnmesh_server.cluster.leadership import Leadership
from fnmesh_server.cluster.roster import Roster
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.transactions.core import Core
from fnmesh_storage.journal import SupersededError

log = logging.getLogger(__name__)

_UNCOUNTED_BYTES = 1 << 20


class WorkerLinks:
    def __init__(
        self,
        core: Core,
        journal: JournalWriter | None,
        stamps: Mapping[int, int],
        leadership: Leadership,
        roster: Roster,
        on_spans: Callable[[str, Spans], None],
    ) -> None:
        """`stamps` says which write made each value in the journal."""
        self.on_event: Callable[[], None]  # has the shell perform the actions that an event caused
        self._core = core
        self._journal = journal
        self._stamps = stamps
        self._leadership = leadership
        self._roster = roster
        self._on_spans = on_spans
        self.budget = ResultBudget(int(limits.MAX_RESULT_MEMORY * machine.memory()))
        self._links: dict[str, Link] = {}
        self._names: dict[Link, str] = {}
        self._unflushed: list[Link] = []
        self._reloads: dict[str, asyncio.Task[None]] = {}
        self._replies: dict[str, asyncio.Queue[Message]] = {}  # to the messages of a reload
        leadership.on_renewal = self._announce_renewal

    async def listen(self, address: str, security: Security) -> str:
        self.security = security
        self._server, bound = await links.listen(address, self, security)
        return bound

    def send(
        self, worker: str, message: Message, values: Sequence[Portable] = (), may_lend: bool = False
    ) -> "asyncio.Task[None] | None":
        """Sends a message to a worker.

        With `may_lend`, a value in a client's shared memory is passed on by reference.
        """
        if (link := self._links.get(worker)) is None:
            return None
        if may_lend and link.shares_memory:
            values = [*map(shared_memory.by_reference, values)]
        return link.send(message, values)

    def queue(self, worker: str, message: Message) -> None:
        """Keeps a message until `flush`, so that those for one worker leave together and in order."""
        if (link := self._links.get(worker)) is not None:
            link.queue(message)
            self._unflushed.append(link)

    def flush(self) -> None:
        unflushed, self._unflushed = self._unflushed, []
        for link in unflushed:
            link.flush()

    def heard_from(self) -> set[str]:
        """Returns the workers that have sent anything since this was last asked."""
        heard = {name for name, link in self._links.items() if link.heard}
        for link in self._names:
            link.heard = False
        return heard

    def reload(self, worker: str, numbers: Sequence[int]) -> None:
        self._reloads[worker] = asyncio.create_task(self._reload(worker, numbers))

    def close(self, worker: str) -> None:
        if (link := self._forget(worker)) is not None:
            link.close()

    @contextlib.contextmanager
    def retiring(self, worker: str) -> Iterator[None]:
        """Stops listening to a worker at once, and tells it to exit after the block."""
        link = self._forget(worker)
        yield
        if link is not None:
            link.send(Message(retire=True))
            link.finish()

    def stop(self) -> None:
        """Forgets every link, so that the workers' ends are not taken for deaths."""
        for worker in list(self._links):
            self._forget(worker)

    def on_message(self, link: Link, message: Message, values: list[Portable]) -> None:
        kind = message.WhichOneof("content")
        try:
            if (worker := self._names.get(link)) is None:
                if kind == "join":
                    self._join(link, message.join)
            elif kind in ("lacking", "restored"):
                self._replies[worker].put_nowait(message)
            elif kind == "later_epoch":
                self._leadership.step_down()
            elif kind == "spans":
                self._on_spans(worker, message.spans)
            else:
                self._core.report(worker, message, values)
            self.on_event()
        except Exception:  # it would close the link, and a healthy worker would count as dead
            log.exception("cannot handle a worker's message")

    def on_values_lost(self, link: Link, message: Message, error: Error) -> None:
        self._core.attempt_failed(message.done.attempt, error)
        self.on_event()

    def on_close(self, link: Link) -> None:
        if (worker := self._names.get(link)) is not None:
            self._core.lose_worker(worker, "died")
            self.on_event()

    def _announce_renewal(self) -> None:
        for link in self._links.values():
            link.send(Message(lease_renewed=True))

    def _join(self, link: Link, join: Join) -> None:
        try:
            name = self._core.admit_worker(join)
        except Error as error:
            link.send(Message(refusal=rpc.to_failure(error)))
            link.finish()
        else:
            self._links[name], self._names[link], link.allocate = link, name, self.budget.allocate
            self._roster.save()

    def _forget(self, worker: str) -> Link | None:
        if (reloading := self._reloads.pop(worker, None)) is not None:
            reloading.cancel()
        if (link := self._links.pop(worker, None)) is not None:
            del self._names[link]
        return link

    async def _reload(self, worker: str, numbers: Sequence[int]) -> None:
        """Has the worker keep those of its values that are the journal's, and sends it the others."""
        replies = self._replies[worker] = asyncio.Queue()
        try:
            stamps = {number: self._stamps.get(number, 0) for number in numbers}
            self.send(worker, Message(keep=Keep(stamps=stamps)))
            for number in (lacking := (await replies.get()).lacking.resources):
                await self._send_value(worker, number, stamps[number])
            current = {number: stamp for number, stamp in stamps.items() if self._is_current(number, stamp)}
            if current != stamps:
                self.send(worker, Message(keep=Keep(stamps=current)))
                await replies.get()
        except SupersededError:
            self._leadership.step_down()
        except Exception as error:
            self._core.lose_worker(worker, f"could not be reloaded: {error}")
        else:
            log.info(
                "%s is up", worker, extra={"kept": len(numbers) - len(lacking), "reloaded": len(lacking)}
            )
            self._core.reloaded(worker)
        self.on_event()

    async def _send_value(self, worker: str, number: int, stamp: int) -> None:
        """Sends a stored value, unless a call replaces its records meanwhile.

        Such a call has used a copy on another worker, which is the value's home from then on.
        """
        assert self._journal is not None
        is_edits = False
        try:
            async for value, is_last in self._journal.values(number):
                if not self._is_current(number, stamp):
                    return
                restore = Restore(resource=number, edits=is_edits, stamp=stamp if is_last else 0)
                self.send(worker, Message(restore=restore), [value])
                await self._replies[worker].get()  # so that no more than one value is in flight
                is_edits = True
        except Exception:
            if self._is_current(number, stamp):
                raise

    def _is_current(self, number: int, stamp: int) -> bool:
        return self._stamps.get(number, 0) == stamp


class ResultBudget:
    """Allocates the memory for what workers send, and refuses any that would take the total past a limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[int, int] = {}  # of the large buffers that are still in use

    def allocate(self, size: int) -> Tensor:
        if size <= _UNCOUNTED_BYTES:
            return buffers.allocate(size)
        if size + sum(self._sizes.copy().values()) > self._limit:
            raise MemoryError
        buffer = buffers.allocate(size)
        self._sizes[id(buffer.base)] = size
        weakref.finalize(buffer.base, self._sizes.pop, id(buffer.base)).atexit = False
        return buffer
