"""Encodes changes as the journal's records, and decodes them. This is a stored format.

A record is the length of its message and that of its values' description, as little-endian uint32s; the
message, from `journal.proto`; the description, as in `fnmesh_protos.transport.wire`; zeros up to a multiple
of 64; and the bytes of its tensors. Strings are every length as a uint64, and then all the bytes.

    Key, with a JSON array in it       Message    Values
    function/[namespace, name]         Function
    model/[namespace, name, version]   Model
    watch/[namespace, name]            Watch
    variable/RESOURCE                  Variable
    roster/                            Roster
    value/RESOURCE                     Value      the whole value, and edits in each later record
    outcome/[namespace, call id]       Outcome    the call's results

An outcome's key has the name of the call's token as a third item, if it has one. The namespace of a stored
failure ends in U+0001. An outcome goes when its client confirms the answer, or when it expires.

A sharded variable has a Variable for each shard. The first bears the variable's name, and lists the rows of
all in `info.shards`. Each other has U+0002 and its number after that name.

An assignment replaces all of a value's records, and so does the next write once its edits outweigh it. A
value is a tensor, or the `parts()` of its class in the worker. These kinds can also be edited:

    Kind      The parts of a whole value                        The parts of an edit
    rows      the tensor                                        row numbers; their new rows
    filling   the shape of a variable that is being loaded;     the next rows
              its first rows
    table     the flavor (0 static, 1 mutable, 2 dense) and     keys; their new values; removed keys
              the least buckets; the load factor; the
              reserved keys; keys; values

Format 1 differs only in its models: their keys have no version, `scope` names their one replica, and none is
watched.
"""

import contextlib
import json
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from fnmesh_graph.library import Entry
from fnmesh_protos.buffers import ALIGNMENT
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import wire
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1.mesh_pb2 import CallResponse
from fnmesh_protos.values import Portable
from fnmesh_server import limits
from fnmesh_server.state import changes
from fnmesh_server.state.changes import Change
from fnmesh_server.state.model import Model, Replica
from fnmesh_server.state.outcomes import RESULTS_DROPPED, CallKey, Reply, result_bytes
from fnmesh_server.state.resources import Reference, Resource, ResourceKey, ResourceKind, Scope
from fnmesh_storage import journal
from fnmesh_storage.journal import Append, Delete, Journal, Put
from fnmesh_storage.journal.base import Summary

_HEADER = struct.Struct("<II")
_STAMP_BYTES = 64  # enough of a value's record to hold its message
# The format has no fields for these facts. It marks a private scope, and a shard's number, inside the names.
_PRIVATE_MARK, _SHARD_MARK = "\1", "\2"


def value_key(number: int) -> str:
    return f"value/{number}"


def encode(change: Change) -> Iterator[journal.Change]:
    """Yields the writes that store a change. Remote tensors are not durable, and yield none."""
    match change:
        case changes.SetValue(number, value, is_edits, stamp):
            message = journal_pb2.Value(stamp=stamp).SerializeToString()
            yield (Append if is_edits else Put)(value_key(number), _pack(message, [value]))
        case changes.SetResource(resource) if resource.key.kind is ResourceKind.VARIABLE:
            yield Put(f"variable/{resource.number}", _pack(_variable_record(resource).SerializeToString()))
        case changes.DropResource(resource) if resource.key.kind is ResourceKind.VARIABLE:
            yield from (Delete(f"variable/{resource.number}"), Delete(value_key(resource.number)))
        case changes.SetFunction(namespace, name, entry) if entry.count:
            record = journal_pb2.Function(
                namespace=namespace,
                definition=entry.definition,
                registrations=entry.count,
                gradient=entry.gradient,
                debug_info=entry.debug_info,
            )
            yield Put(_key("function", namespace, name), _pack(record.SerializeToString()))
        case changes.SetFunction(namespace, name):
            yield Delete(_key("function", namespace, name))
        case changes.SetModel(model):
            # Protobuf merges messages that follow each other, which spares a copy of the library.
            places = journal_pb2.Model()
            for scope, worker in model.replicas:
                places.replicas.add(scope=_scope_text(scope), worker=worker)
            yield Put(_model_key(model), _pack(model.record.SerializeToString() + places.SerializeToString()))
        case changes.DropModel(model):
            yield Delete(_model_key(model))
        case changes.SetWatch(namespace, name, journal_pb2.Watch() as watch):
            yield Put(_key("watch", namespace, name), _pack(watch.SerializeToString()))
        case changes.SetWatch(namespace, name):
            yield Delete(_key("watch", namespace, name))
        case changes.SetRoster(joined, replacements):
            roster = journal_pb2.Roster(joined=joined, replacements=replacements)
            yield Put("roster/", _pack(roster.SerializeToString()))
        case changes.KeepOutcome(key, Reply() as reply):
            yield Put(_outcome_key(key), _outcome_record(key, reply))
        case changes.DropOutcome(key):
            yield Delete(_outcome_key(key))


def read_changes(stored: Journal) -> Iterator[Change]:
    """Yields the changes that rebuild the catalog. Values stay in the journal until their workers join."""

    def read(kind: str) -> Iterator[tuple[bytes, list[Portable]]]:
        return map(unpack, stored.scan(f"{kind}/"))

    for encoded, _ in read("function"):
        function = journal_pb2.Function.FromString(encoded)
        entry = Entry(function.definition, function.registrations, function.gradient, function.debug_info)
        yield changes.SetFunction(function.namespace, function.definition.signature.name, entry)
    for encoded, _ in read("model"):
        yield changes.SetModel(_model(journal_pb2.Model.FromString(encoded)))
    for encoded, _ in read("watch"):
        watch = journal_pb2.Watch.FromString(encoded)
        yield changes.SetWatch(watch.namespace, watch.config.name, watch)
    variables = [journal_pb2.Variable.FromString(encoded) for encoded, _ in read("variable")]
    yield from map(changes.SetResource, _resources(variables))
    for summary in stored.summaries("value/", _STAMP_BYTES):
        yield changes.SetStamp(int(summary.key.removeprefix("value/")), _stamp(summary))
    for encoded, _ in read("roster"):
        roster = journal_pb2.Roster.FromString(encoded)
        yield changes.SetRoster(tuple(roster.joined), dict(roster.replacements))
    for encoded, values in read("outcome"):
        outcome = journal_pb2.Outcome.FromString(encoded)
        reply = Reply(outcome.response, [value for value in values if isinstance(value, np.ndarray)])
        key = CallKey(outcome.namespace, outcome.call_id, outcome.owner)
        yield changes.KeepOutcome(key, RESULTS_DROPPED if outcome.results_dropped else reply, wrote=True)


def upgrade(stored: Journal, models: Sequence[Model]) -> Iterator[journal.Change]:
    """Yields the writes that move the models of format 1, whose keys lack a version, to today's keys."""
    keys = set(stored.keys("model/"))
    for model in models:
        if (old := _key("model", model.namespace, model.name)) in keys:
            yield from (Delete(old), *encode(changes.SetModel(model)))


def unpack(record: Tensor) -> tuple[bytes, list[Portable]]:
    """Returns a record's message and its values."""
    message_size, layout_size = _HEADER.unpack_from(record.data)
    middle = _HEADER.size + message_size
    end = middle + layout_size
    values = wire.unpack(record[middle:end].data, record[end + -end % ALIGNMENT :])
    return record[_HEADER.size : middle].tobytes(), values


def _pack(message: bytes, values: Sequence[Portable] = ()) -> list[bytes | memoryview]:
    packed = wire.pack(values)
    head = _HEADER.pack(len(message), len(packed.layout)) + message + packed.layout
    return [head, bytes(-len(head) % ALIGNMENT), *packed.buffers]


def _stamp(summary: Summary) -> int:
    """Returns the stamp of a stored value. The checksums stand in for one that an earlier release left out.

    Damage only gives a stamp that no worker has, so the value is read, and then the damage is found.
    """
    with contextlib.suppress(struct.error, DecodeError):
        message = summary.head[_HEADER.size :][: _HEADER.unpack_from(summary.head)[0]]
        return journal_pb2.Value.FromString(message).stamp or summary.checksums
    return 0


def _key(kind: str, *names: str | int) -> str:
    return f"{kind}/{json.dumps(names)}"


def _outcome_key(key: CallKey) -> str:
    return _key("outcome", *key) if key.owner else _key("outcome", key.namespace, key.call_id)


def _model_key(model: Model) -> str:
    return _key("model", model.namespace, model.name, model.version)


def _model(record: journal_pb2.Model) -> Model:
    replicas = [Replica(_scope_of(replica.scope), replica.worker) for replica in record.replicas]
    replicas = replicas or [Replica(_scope_of(record.scope))]
    record.ClearField("replicas")
    record.ClearField("scope")
    return Model(record, replicas)


def _scope_text(scope: Scope) -> str:
    return _PRIVATE_MARK * scope.is_private + scope.name


def _scope_of(text: str) -> Scope:
    return Scope(text.removeprefix(_PRIVATE_MARK), text.startswith(_PRIVATE_MARK))


def _name_text(name: str, shard: int) -> str:
    return f"{name}{_SHARD_MARK}{shard}" if shard else name


def _variable_record(resource: Resource) -> journal_pb2.Variable:
    key, number, info, edit_bytes = resource[:4]
    record = journal_pb2.Variable(
        namespace=_scope_text(key.scope), info=info, resource=number, edit_bytes=edit_bytes
    )
    record.info.name = _name_text(key.name, key.shard)
    return record


def _resources(records: Sequence[journal_pb2.Variable]) -> Iterator[Resource]:
    # A record is a shard only if a first shard lists it: a function could once put the mark in any name.
    shards = {
        (first.namespace, _name_text(first.info.name, index)): (first.info.name, index)
        for first in records
        for index in range(len(first.info.shards))
    }
    for record in records:
        record.info.name, shard = shards.get((record.namespace, record.info.name), (record.info.name, 0))
        key = ResourceKey(_scope_of(record.namespace), record.info.name, shard)
        yield Resource(key, record.resource, record.info, record.edit_bytes)


def _outcome_record(key: CallKey, reply: Reply) -> list[bytes | memoryview]:
    references = [result.to_proto() for result in reply.results if isinstance(result, Reference)]
    tensors = [result for result in reply.results if isinstance(result, np.ndarray)]
    record = journal_pb2.Outcome(
        namespace=key.namespace,
        call_id=key.call_id,
        owner=key.owner,
        response=reply.response + CallResponse(results=references).SerializeToString(),
        results_dropped=result_bytes(tensors) > limits.MAX_OUTCOME_BYTES,
    )
    return _pack(record.SerializeToString(), [] if record.results_dropped else tensors)
