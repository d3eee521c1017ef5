"""What the core asks its shell to do. The shell performs actions in order, and reports back with events."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from fnmesh_protos.errors import Error
from fnmesh_protos.v1.link_pb2 import Message
from fnmesh_protos.values import Portable
from fnmesh_server.planning.cache import Build
from fnmesh_server.state.changes import Change
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.transactions.calls import Answer, Call, Waiter


class Respond(NamedTuple):
    waiter: Waiter
    answer: Answer


class Send(NamedTuple):
    """Sends a message to a worker, unless its link has closed."""

    worker: str
    message: Message
    values: Sequence[Portable] = ()


class Dispatch(NamedTuple):
    """Sends each worker its order to run the call's attempt. If that cannot be done, report `fail`."""

    call: Call
    orders: Sequence[Send]


class Compute(NamedTuple):
    """Runs a build's work off the event loop. Report `computed`."""

    build: Build[Any]


class Record(NamedTuple):
    """Writes changes to the journal, all or none. Report `recorded`, in the order of the writes."""

    call: Call
    changes: Sequence[Change]


class RecordLater(NamedTuple):
    """Adds a change that a crash may lose to the journal's next write."""

    change: Change


class SetTimer(NamedTuple):
    """Starts a timer. Report `expire` when it ends, unless the call has ended."""

    call: Call
    seconds: float


class Ended(NamedTuple):
    """Says that a call which ran, or was meant to, is over, so that its timer and its uploads can stop."""

    call: Call
    answer: Reply | Error


class StartJob(NamedTuple):
    """Runs a job's work. It may report `commit_job` once, and must end by reporting `finish_job`."""

    call: Call


class StopJob(NamedTuple):
    call: Call


class Reload(NamedTuple):
    """Has a worker hold the journal's values of just these resources. Report `reloaded` or `lose_worker`."""

    worker: str
    numbers: Sequence[int]


class Disconnect(NamedTuple):
    """Closes a worker's link, and restarts the process if the coordinator supervises it."""

    worker: str
    why: str


Action: TypeAlias = (
    Respond
    | Send
    | Dispatch
    | Compute
    | Record
    | RecordLater
    | SetTimer
    | Ended
    | StartJob
    | StopJob
    | Reload
    | Disconnect
)
