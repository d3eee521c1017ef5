"""How a worker that was started by itself finds the leader among its coordinators."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import grpc

from fnmesh_protos.settings import WorkerSettings
from fnmesh_protos.transport import leaders, link, rpc
from fnmesh_protos.v1 import mesh_pb2

log = logging.getLogger(__name__)

_JOIN = mesh_pb2.DESCRIPTOR.services_by_name["Mesh"].methods_by_name["Join"]
_ANSWER_SECONDS = 10
_DOUBT_SECONDS = 1.5
_POLL_SECONDS = 0.25


class Invitation(NamedTuple):
    """The way to a coordinator's link. The secret is that coordinator's alone, and so of one epoch."""

    address: str
    secret: bytes
    epoch: int = 0


async def find_leader(settings: WorkerSettings, after: int | None = None) -> Invitation:
    """Waits until one of the coordinators leads, or raises the reason why one has refused the worker.

    With `after`, it waits for a leader of a later epoch than that.
    """
    asking = [asyncio.create_task(_ask(address, settings, after)) for address in leaders.split(settings.join)]
    try:
        return await next(asyncio.as_completed(asking))
    finally:
        for task in asking:
            task.cancel()


async def find_successor(settings: WorkerSettings, epoch: int, renewed_at: Callable[[], float]) -> Invitation:
    """Waits for a later leader than the worker's own, which may be frozen or cut off from its database.

    It looks only while no renewal of that one's lease has been heard of lately, by `time.monotonic`.
    """
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if time.monotonic() - (last := renewed_at()) > _DOUBT_SECONDS:
            finding = asyncio.create_task(find_leader(settings, after=epoch))
            try:
                while renewed_at() == last and not finding.done():
                    await asyncio.wait([finding], timeout=_POLL_SECONDS)
                if finding.done():
                    return finding.result()
            finally:
                finding.cancel()


async def _ask(address: str, settings: WorkerSettings, after: int | None) -> Invitation:
    metadata, said = rpc.credentials(os.environ.get(rpc.TOKEN_VARIABLE)), ""
    while True:
        # A new connection each time, since one name may stand for several coordinators.
        async with rpc.open_channel(address, settings.tls, grpc.aio) as channel:
            try:
                ask = rpc.bind_method(channel, _JOIN)
                answer = await ask(mesh_pb2.JoinRequest(), timeout=_ANSWER_SECONDS, metadata=metadata)
                if after is None or answer.epoch > after:
                    host = link.split_address(address)[0]
                    return Invitation(link.join_address(host, answer.link_port), answer.secret, answer.epoch)
            except grpc.RpcError as failure:
                if after is None and (refusal := rpc.reported_error(failure)):
                    raise refusal from None
                if after is None and said != (said := failure.details() or "") != leaders.STANDING_BY:
                    log.warning("waiting for the coordinator at %s: %s", address, said)
        await asyncio.sleep(leaders.RETRY_SECONDS)
