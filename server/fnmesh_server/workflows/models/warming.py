"""Prepares a new version and tries it out, so that a bad one never takes a request."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.model_files import WARM_UP_FILE
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.serving import warm_up
from fnmesh_server.serving.routes import Version
from fnmesh_server.state.model import Model
from fnmesh_server.tasks import on_thread
from fnmesh_server.transactions import invocations
from fnmesh_server.transactions.arguments import Argument
from fnmesh_server.transactions.operations import CallSignature, Goal, Request
from fnmesh_server.workflows.models.loading import without_inputs
from fnmesh_server.workflows.models.routing import describe_version
from fnmesh_storage import model_functions
from fnmesh_storage.files import Folder

# A signature that fails with one of these would fail on any worker, at any time.
_NEVER_RUNS = (StatusCode.UNIMPLEMENTED, StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND)


class WarmUp(NamedTuple):
    """A call that must succeed before a model takes any other."""

    signature: str
    names: Sequence[str]
    arguments: Sequence[Argument]


async def prepare(coordinator: Coordinator, model: Model) -> None:
    """Prepares every signature on every replica.

    One that can never run is left out, unless it is the last.
    """
    refusals: dict[str, Error] = {}
    for signature in {item.function: item for item in model.signatures.values()}.values():
        try:
            await _on_every_replica(coordinator, without_inputs(model, signature), Goal.PREPARE)
        except Error as error:
            if error.code not in _NEVER_RUNS:
                raise
            refusals |= {
                key: error for key, item in model.signatures.items() if item.function == signature.function
            }
    if len(refusals) == len(model.signatures):
        raise model_functions.all_reasons(refusals)
    for key, reason in refusals.items():
        model.refuse(key, reason)


async def prepare_again(coordinator: Coordinator, model: Model) -> None:
    """Prepares new replicas of a model that is in service."""
    for signature in model.signatures.values() if model.replicas else ():
        await _on_every_replica(coordinator, without_inputs(model, signature), Goal.PREPARE)


async def make_calls(coordinator: Coordinator, model: Model, calls: Sequence[WarmUp]) -> None:
    try:
        for call in calls:
            await _on_every_replica(coordinator, invocations.call_signature(model, *call))
    except Error as error:
        error.message = f"the warm-up failed, so the model was not loaded: {error.message}"
        raise


async def replay_file(coordinator: Coordinator, model: Model, folder: Folder, rounds: int) -> None:
    """Makes the requests of the model's own warm-up file, if it has one."""
    try:
        for request in await on_thread(warm_up.read_requests, folder) if rounds else ():
            version = Version(model.namespace, model.name, describe_version(model))
            for call in rounds * await on_thread(warm_up.calls_of, request, version):
                signature = model.signature(call.signature)
                operation = CallSignature(
                    model, model.replicas[0], signature, call.inputs, outputs=call.outputs
                )
                await _on_every_replica(coordinator, operation)
    except Error as error:
        error.message = f"the requests in {WARM_UP_FILE} cannot be replayed: {error.message}"
        raise


async def _on_every_replica(coordinator: Coordinator, call: CallSignature, goal: Goal = Goal.RUN) -> None:
    requests = (Request(call._replace(replica=replica), goal=goal) for replica in call.model.replicas)
    for answer in await asyncio.gather(*map(coordinator.start, requests)):
        if isinstance(answer, Error):
            raise answer
