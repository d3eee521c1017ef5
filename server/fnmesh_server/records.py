"""What the coordinator keeps in the journal, and under which keys. `docs/state.md` describes the format."""

import json
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from google.protobuf.message import Message

from fnmesh_graph.library import Entry
from fnmesh_protos import wire
from fnmesh_protos.buffers import ALIGNMENT
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.values import Portable
from fnmesh_server import limits
from fnmesh_server.calls import Effect, Reply
from fnmesh_server.catalog import PRIVATE, Catalog, Variable
from fnmesh_server.models.model import Model
from fnmesh_server.outcomes import RESULTS_DROPPED, Key, Outcomes, result_bytes
from fnmesh_storage.journal import Append, Change, Delete, Journal, Put

_HEADER = struct.Struct("<II")
# What replaying one record of edits costs beyond its bytes. It bounds how many a variable can gather.
_EDIT_OVERHEAD = 16 << 10


def encode(message: Message | None, values: Sequence[Portable] = ()) -> list[bytes | memoryview]:
    encoded, packed = b"" if message is None else message.SerializeToString(), wire.pack(values)
    head = _HEADER.pack(len(encoded), len(packed.layout)) + encoded + packed.layout
    return [head, bytes(-len(head) % ALIGNMENT), *packed.buffers]


def decode(record: Tensor) -> tuple[bytes, list[Portable]]:
    message_size, layout_size = _HEADER.unpack_from(record.data)
    middle = _HEADER.size + message_size
    end = middle + layout_size
    return record[_HEADER.size : middle].tobytes(), wire.unpack(
        record[middle:end].data, record[end + -end % ALIGNMENT :]
    )


def _key(kind: str, namespace: str, name: str) -> str:
    return f"{kind}/{json.dumps([namespace, name])}"


def value_key(variable: Variable) -> str:
    return f"value/{variable.resource}"


def wants_whole(variable: Variable) -> bool:
    """Once its edits outweigh its value, a variable's next write replaces them all: that is compaction."""
    return variable.info is None or variable.edit_bytes > variable.info.size


def edit_bytes_after(effect: Effect) -> int:
    if effect.is_move:
        return effect.variable.edit_bytes
    if not effect.is_edits or effect.value is None:
        return 0
    return effect.variable.edit_bytes + wire.pack([effect.value]).size + _EDIT_OVERHEAD


def of_effect(effect: Effect) -> Iterator[Change]:
    variable, key = effect.variable, f"variable/{effect.variable.resource}"
    if variable.is_transient:
        return
    if effect.info is None:
        yield from (Delete(key), Delete(value_key(variable)))
        return
    if effect.value is not None:
        yield (Append if effect.is_edits else Put)(value_key(variable), encode(None, [effect.value]))
    edit_bytes = edit_bytes_after(effect)
    if (effect.info, edit_bytes) != (variable.info, variable.edit_bytes):
        record = journal_pb2.Variable(
            namespace=variable.namespace, info=effect.info, resource=variable.resource, edit_bytes=edit_bytes
        )
        yield Put(key, encode(record))


def of_variable(namespace: str, variable: Variable, id: int) -> Change:
    """Moves a variable's value to a namespace, and gives it an id."""
    record = journal_pb2.Variable(
        namespace=namespace, info=variable.info, resource=variable.resource, edit_bytes=variable.edit_bytes
    )
    record.info.id = id
    return Put(f"variable/{variable.resource}", encode(record))


def of_model(record: journal_pb2.Model) -> Change:
    return Put(_key("model", record.namespace, record.name), encode(record))


def without_model(record: journal_pb2.Model) -> Change:
    return Delete(_key("model", record.namespace, record.name))


def of_function(namespace: str, name: str, entry: Entry) -> Change:
    if not entry.count:
        return Delete(_key("function", namespace, name))
    record = journal_pb2.Function(
        namespace=namespace,
        definition=entry.definition,
        registrations=entry.count,
        gradient=entry.gradient,
        debug_info=entry.debug_info,
    )
    return Put(_key("function", namespace, name), encode(record))


def of_outcome(key: Key, reply: Reply) -> Iterator[Change]:
    if key[1]:
        dropped = result_bytes(reply.results) > limits.MAX_OUTCOME_BYTES
        record = journal_pb2.Outcome(
            namespace=key[0], call_id=key[1], response=reply.response, results_dropped=dropped
        )
        yield Put(_key("outcome", *key), encode(record, [] if dropped else reply.results))


def without_outcome(key: Key) -> Change:
    return Delete(_key("outcome", *key))


def load(journal: Journal, catalog: Catalog, outcomes: Outcomes) -> None:
    """Everything but the variables' values, which go to each worker when it joins."""

    def read(kind: str) -> Iterator[tuple[bytes, list[Portable]]]:
        return (decode(journal.read(journal.records(key)[0])) for key in journal.keys(f"{kind}/"))

    for encoded, _ in read("function"):
        function = journal_pb2.Function.FromString(encoded)
        entry = Entry(function.definition, function.registrations, function.gradient, function.debug_info)
        catalog.open(function.namespace).library.apply({function.definition.signature.name: entry})
    scopes = set()
    for encoded, _ in read("model"):
        model = Model(journal_pb2.Model.FromString(encoded))
        catalog.open(model.record.namespace).models[model.name] = model
        scopes.add(model.scope)
    leftovers: list[Change] = []
    for encoded, _ in read("variable"):
        stored = journal_pb2.Variable.FromString(encoded)
        variable = Variable(stored.namespace, stored.info.name, stored.resource, edit_bytes=stored.edit_bytes)
        if stored.namespace.startswith(PRIVATE) and stored.namespace not in scopes:
            # A crash cut short a load, a restore, or the freeing of what they replaced.
            leftovers += of_effect(Effect(variable, None))
            continue
        catalog.open(stored.namespace).variables[variable.name] = variable
        catalog.update(variable, stored.info)
    if leftovers:
        journal.write(leftovers)
    for encoded, values in read("outcome"):
        outcome = journal_pb2.Outcome.FromString(encoded)
        reply = Reply(outcome.response, [value for value in values if isinstance(value, np.ndarray)])
        # Its time starts again, so that a long outage does not count against a client that still retries.
        outcomes.keep(
            (outcome.namespace, outcome.call_id),
            RESULTS_DROPPED if outcome.results_dropped else reply,
            wrote=True,
        )
