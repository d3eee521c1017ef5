"""The two ends of an attempt: the orders that start it, and the changes that its workers' reports make."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fnmesh_graph.devices import worker_of
from fnmesh_graph.passes.resources import KeptResult
from fnmesh_protos.buffers import ALIGNMENT
from fnmesh_protos.dtypes import STRING
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport import staging, wire
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.link_pb2 import Done, Message, Pin
from fnmesh_protos.v1.mesh_pb2 import CallResponse, VariableInfo
from fnmesh_server.planning.planner import Plan, Program
from fnmesh_server.state.catalog import Catalog, joined
from fnmesh_server.state.changes import Change, DropResource, SetResource, SetValue
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.state.resources import Reference, Resource, ResourceKey, ResourceKind, new_id
from fnmesh_server.transactions import copies, operations
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.binding import Location
from fnmesh_server.transactions.calls import Attempt, Call
from fnmesh_server.transactions.operations import Goal

# What replaying one record of edits costs beyond its bytes. It bounds how many a variable can gather.
_EDIT_OVERHEAD = 16 << 10
# A link writes values of this size at once. Larger ones may travel in chunks or in shared memory.
_SMALL_ORDER_BYTES = 64 << 10


def workers_of(plan: Plan, location: Location) -> list[str]:
    return list(
        {**plan.parts, **dict.fromkeys(copies.workers_of(location.copies))} if location.copies else plan.parts
    )


def orders(call: Call, attempt: Attempt, catalog: Catalog) -> Iterator[Send]:
    keys, numbers, plan = attempt.location.keys, attempt.location.numbers, attempt.plan
    needs_values = attempt.is_recorded and not isinstance(call.request.operation, operations.MoveResource)
    only_prepares = call.request.goal is Goal.PREPARE
    tensors = call.tensors if plan.feed is None or only_prepares else plan.feed(call.tensors)
    copying = (
        copies.instructions(attempt.location.copies) if attempt.location.copies and not only_prepares else {}
    )
    stages_results = call.request.stages_results and _may_stage_results(call, keys, catalog)
    for worker in call.workers:
        message = Message()
        run = message.run
        run.attempt = attempt.number
        if worker in copying:
            run.copying.CopyFrom(copying[worker])
        if (part := plan.parts.get(worker)) is None:
            yield Send(worker, message)
            continue
        run.plan, run.is_pinned, run.only_prepare = plan.id, attempt.is_early, only_prepares
        run.resources.extend([numbers[i] for i in part.resources])
        if isinstance(operation := call.request.operation, operations.MoveResource):
            run.stamp = catalog.stamps.get(operation.resource.number, 0)
        if needs_values:
            run.send_writes = True
            run.send_whole.extend(numbers[i] for i in part.resources if _wants_whole(catalog.get(keys[i])))
        run.stages_results = stages_results
        own = () if only_prepares else (tensors[i] for i in part.tensors)
        yield Send(worker, message, [x.reference(worker) if type(x) is Staged else x for x in own])


def pin(attempt: Attempt, orders: Sequence[Send]) -> Iterator[Send]:
    """Has the workers keep the present values for an asynchronous step.

    A small order says so itself. For each of the others, this yields a message to send ahead of it.
    """
    for worker, message, values in orders:
        if (part := attempt.plan.parts.get(worker)) is not None:
            numbers = [attempt.location.numbers[i] for i in part.pinned]
            if _keeps_its_place(values):
                message.run.pins.extend(numbers)
            else:
                yield Send(worker, Message(pin=Pin(attempt=attempt.number, resources=numbers)))


def conclude(call: Call, attempt: Attempt, program: Program, catalog: Catalog) -> tuple[list[Change], Reply]:
    """Returns the changes that commit an attempt on which every worker has reported, and the call's reply."""
    operation, keys = call.request.operation, attempt.location.keys
    if isinstance(operation, operations.DeleteVariable):
        # A worker reports no write for a value that was lost.
        return [DropResource(resource) for resource in filter(None, map(catalog.get, keys))], Reply()
    if isinstance(operation, operations.MoveResource):
        (resource,) = filter(None, map(catalog.get, keys))
        home = attempt.plan.homes[1 - keys.index(resource.key)]
        others = [device for device in resource.copies if worker_of(device) != worker_of(home)]
        moved = resource.held_on([home, *others])
        return [SetResource(moved)], Reply()
    changes = list(_writes(call, attempt, catalog)) if program.writes else []
    if attempt.location.copies and call.request.goal is Goal.RUN:
        changes = copies.with_new_holders(changes, attempt.location.copies, catalog)
    made = {
        change.resource.key: change.resource.info for change in changes if isinstance(change, SetResource)
    }
    if isinstance(operation, operations.CreateVariable):
        return changes, Reply(
            CallResponse(created=joined([made[key] for key in sorted(made)])).SerializeToString()
        )
    results = _results(attempt, program)
    if isinstance(operation, operations.CallSignature):
        return changes, Reply(operation.signature.response, results)
    if isinstance(operation, operations.ReadVariable) and len(results) > 1:
        is_staged = any(isinstance(shard, Staged) for shard in results)
        return changes, Reply(b"", [Staged.joined(results) if is_staged else np.concatenate(results)])
    if made and call.binding is not None:
        uses = zip(program.resources, call.binding.keys)
        kept = sorted((use.key.position, key) for use, key in uses if isinstance(use.key, KeptResult))
        return changes, Reply(b"", [*results, *(Reference(key, info=made[key]) for _, key in kept)])
    return changes, Reply(b"", results)


def _keeps_its_place(values: Sequence[Any]) -> bool:
    """Returns whether a message with these values is so small that no later one can overtake it."""
    are_numbers = all(type(x) is np.ndarray and x.dtype != STRING for x in values)
    return are_numbers and sum(x.nbytes + ALIGNMENT for x in values) <= _SMALL_ORDER_BYTES


def _may_stage_results(call: Call, keys: Sequence[ResourceKey], catalog: Catalog) -> bool:
    """Only a call that can simply be run again may lose its results. Of a variable, all shards go one way."""
    # By then, a later call of its thread may have written what it read.
    if call.request.keeps_order and _reads_variables(call, keys):
        return False
    if isinstance(call.request.operation, operations.ReadVariable):
        return all(shard.info.size >= staging.MIN_BYTES for shard in filter(None, map(catalog.get, keys)))
    return not call.built_program.writes


def _reads_variables(call: Call, keys: Sequence[ResourceKey]) -> bool:
    """Returns whether a call uses anything that another could change."""
    assert call.invocation is not None
    is_constant = call.invocation.source.reads_constants
    return not is_constant and any(key.kind is ResourceKind.VARIABLE for key in keys)


def _wants_whole(resource: Resource | None) -> bool:
    """Returns whether the journal needs the whole of a new value.

    Once its edits outweigh its value, a variable's next write replaces them all, which compacts it.
    """
    return resource is None or resource.edit_bytes > resource.info.size


def _results(attempt: Attempt, program: Program) -> list[Any]:
    results: list[Tensor | Staged | None] = [None] * program.result_count
    for worker, part in attempt.plan.parts.items():
        positions, values = part.results, attempt.reports[worker][1]
        # A result may outlive the call, and must not keep the written values in its message alive.
        shares_buffer = len(values) > len(positions)
        for position, value in zip(positions, values):
            if isinstance(value, np.ndarray):
                results[position] = value.copy() if shares_buffer else value
            else:
                results[position] = staging.from_reference(value, worker)
    return [result for result in results if result is not None]


def _writes(call: Call, attempt: Attempt, catalog: Catalog) -> Iterator[Change]:
    if not any(done.writes for done, _ in attempt.reports.values()):
        return
    keys = attempt.location.keys
    positions = {number: position for position, number in enumerate(attempt.location.numbers)}
    for worker, part in attempt.plan.parts.items():
        done, values = attempt.reports[worker]
        written = values[len(part.results) :]
        for index, write in enumerate(done.writes):
            position = positions[write.resource]
            key, old, edit_bytes = keys[position], catalog.get(keys[position]), 0
            if not write.dtype:
                yield from () if old is None else [DropResource(old)]
                continue
            if written and key.kind is ResourceKind.VARIABLE:
                yield SetValue(write.resource, written[index], write.edits, attempt.number)
                if write.edits and old is not None:
                    edit_bytes = old.edit_bytes + wire.pack([written[index]]).size + _EDIT_OVERHEAD
            if old is None:
                yield SetResource(_new_resource(call, key, write, attempt.plan.homes[position]))
            elif (old.info.size, old.info.shape, old.info.dtype) != (write.size, write.shape, write.dtype):
                resized = old.with_info(dtype=write.dtype, size=write.size)
                resized.info.shape[:] = write.shape
                yield SetResource(resized._replace(edit_bytes=edit_bytes))
            elif edit_bytes != old.edit_bytes:
                yield SetResource(old._replace(edit_bytes=edit_bytes))


def _new_resource(call: Call, key: ResourceKey, write: Done.Write, device: str) -> Resource:
    info = VariableInfo(
        name=key.name, id=new_id(), device=device, dtype=write.dtype, shape=write.shape, size=write.size
    )
    planned = call.invocation and call.invocation.new_variable
    if planned and len(planned.shards) > 1 and not key.shard:
        info.shards.extend(VariableInfo.Shard(rows=shard.rows) for shard in planned.shards)
    operation = call.request.operation
    client_id = operation.client_id if isinstance(operation, operations.CallFunction) else ""
    return Resource(key, write.resource, info, client_id=client_id)
