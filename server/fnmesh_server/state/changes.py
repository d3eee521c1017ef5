"""Every change that can be made to the catalog.

A commit writes its changes to the journal and then gives each to `Catalog.apply`. Recovery reads them
from the journal and gives each to the same method.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fnmesh_graph.library import Entry
from fnmesh_protos.v1.journal_pb2 import Watch
from fnmesh_protos.values import Portable
from fnmesh_server.state.model import Model
from fnmesh_server.state.outcomes import CallKey, Refusal, Reply
from fnmesh_server.state.resources import Resource


class SetResource(NamedTuple):
    """Gives a key its resource. Another key that had it loses it, which is how a restore moves values in."""

    resource: Resource


class DropResource(NamedTuple):
    resource: Resource


class SetValue(NamedTuple):
    """Journals a value, or edits to one, that a worker has prepared."""

    number: int
    value: Portable
    is_edits: bool = False
    stamp: int = 0  # the number of the attempt that wrote it


class SetStamp(NamedTuple):
    """Notes which write made a resource's stored value. Only recovery needs it, as it reads no values."""

    number: int
    stamp: int


class SetFunction(NamedTuple):
    """Registers or updates a function. An entry with no registrations left removes it."""

    namespace: str
    name: str
    entry: Entry


class SetModel(NamedTuple):
    """Publishes a version of a model, in place of any that has its number."""

    model: Model


class DropModel(NamedTuple):
    model: Model


class SetWatch(NamedTuple):
    """Has a model follow the versions in a folder, or with None ends that."""

    namespace: str
    name: str
    watch: Watch | None


class SetRoster(NamedTuple):
    joined: Sequence[str]  # the workers that were started by themselves, and are connected
    replacements: Mapping[int, int]  # for each drained task, its stand-in


class KeepOutcome(NamedTuple):
    key: CallKey
    answer: Reply | Refusal
    wrote: bool


class DropOutcome(NamedTuple):
    key: CallKey


Change: TypeAlias = (
    SetResource
    | DropResource
    | SetValue
    | SetStamp
    | SetRoster
    | SetFunction
    | SetModel
    | DropModel
    | SetWatch
    | KeepOutcome
    | DropOutcome
)
