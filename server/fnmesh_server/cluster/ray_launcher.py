"""Starts workers as actors in a Ray placement group. Ray reserves and hosts them, and carries no calls."""

import asyncio
import contextlib
import dataclasses
import functools
import ipaddress
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fnmesh_graph import devices
from fnmesh_protos.errors import exhausted, failed_precondition, unavailable
from fnmesh_protos.settings import ServerSettings, WorkerSettings
from fnmesh_protos.transport import link
from fnmesh_server.cluster.ray_actor import FnmeshWorker

log = logging.getLogger(__name__)

T = TypeVar("T")
Resources = Mapping[str, float]

_ANSWER_SECONDS = 10
# Long enough for Ray to take back what a coordinator that was just killed had reserved.
_RESERVE_SECONDS = 20
_PLACE_SECONDS = 40

# Any of Ray's functions can block while its head is away.
_THREADS = ThreadPoolExecutor(thread_name_prefix="ray")
_Actor: Any = ray.remote(FnmeshWorker)


async def _ask(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function, *args)


async def _release(function: Callable[..., None], *args: Any) -> None:
    """Asks Ray to free something.

    If Ray does not answer, it frees the thing itself when this process ends.
    """
    with contextlib.suppress(RayError, TimeoutError):
        await asyncio.wait_for(_ask(function, *args), _ANSWER_SECONDS)


class RayProcess:
    """One process of a worker, in an actor of its own. Ray never restarts it: it could not reload it."""

    def __init__(
        self, actor_class: Any, settings: WorkerSettings, secret: bytes, tls_files: Mapping[str, bytes]
    ) -> None:
        self._was_working = False
        self._killed = asyncio.Event()
        self._life = asyncio.create_task(self._live(actor_class, settings, secret, tls_files))

    def has_ended(self) -> bool:
        return self._life.done()

    def is_working(self) -> bool:
        was_working, self._was_working = self._was_working, False
        return was_working

    def kill(self) -> None:
        self._killed.set()

    async def _live(
        self, actor_class: Any, settings: WorkerSettings, secret: bytes, tls_files: Mapping[str, bytes]
    ) -> None:
        actor = await _ask(actor_class.remote)
        following = asyncio.create_task(self._follow(actor, settings, secret, tls_files))
        following.add_done_callback(lambda _: self._killed.set())
        await self._killed.wait()
        following.cancel()
        await _release(ray.kill, actor)

    async def _follow(
        self, actor: Any, settings: WorkerSettings, secret: bytes, tls_files: Mapping[str, bytes]
    ) -> None:
        try:
            # Not the constructor's arguments, which Ray keeps in its table of actors.
            async with asyncio.timeout(_PLACE_SECONDS):
                await (await _ask(actor.start.remote, settings, secret, tls_files))
            while not (report := await (await _ask(actor.watch.remote))).has_ended:
                self._was_working |= report.is_working
                print(report.lines.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        except TimeoutError:
            log.error("Ray has yet to place %s; check that a live node has room for it", settings.name)
        except RayError as error:
            log.error("Ray lost the actor of %s: %s", settings.name, error)


@contextlib.asynccontextmanager
async def launchers(
    settings: ServerSettings, link_address: str, secret: bytes
) -> AsyncIterator[dict[str, Callable[[], RayProcess]]]:
    await _ask(_connect, settings.ray)
    coordinator = await _ask(_address_for_nodes, link_address)
    paths = dataclasses.asdict(settings.tls) if settings.tls else {}
    tls_files = {role: Path(path).read_bytes() for role, path in paths.items() if path}
    bundle = {"CPU": settings.cpus, "GPU": settings.gpus, "memory": settings.memory}
    group = await _ask(_reserve, {kind: each for kind, each in bundle.items() if each}, settings.workers)

    def launcher(task: int) -> Callable[[], RayProcess]:
        actor_class = _Actor.options(
            num_cpus=settings.cpus,
            num_gpus=settings.gpus,
            memory=settings.memory or None,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, task),
        )
        worker = WorkerSettings(coordinator=coordinator, name=devices.worker_name(task), **settings.shared())
        return functools.partial(RayProcess, actor_class, worker, secret, tls_files)

    try:
        yield {devices.worker_name(task): launcher(task) for task in range(settings.workers)}
    finally:
        await _release(ray.util.remove_placement_group, group)


def _connect(address: str) -> None:
    try:
        if address != "auto":  # Ray itself tries a wrong address for many minutes
            socket.create_connection(link.split_address(address), _ANSWER_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise unavailable(
            f"cannot use the Ray cluster at {address}: {error.__cause__ or error}; check the address and "
            "RAY_AUTH_MODE, and that this machine is one of its nodes"
        ) from None


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _address_for_nodes(link_address: str) -> str:
    here = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    address = link.dialable(link_address, here)
    host = socket.getaddrinfo(*link.split_address(address))[0][4][0]
    others = sorted({node["NodeManagerAddress"] for node in _live_nodes()} - {here})
    if others and ipaddress.ip_address(host).is_loopback:
        raise failed_precondition(
            f"the coordinator listens on loopback, where Ray's node at {others[0]} cannot reach it; "
            "pass --listen 0.0.0.0:7420, and set a token"
        )
    return address


def _reserve(bundle: Resources, workers: int) -> PlacementGroup:
    """Reserves a placement group, or says why it cannot.

    Ray would wait for ever for a group that does not fit.
    """
    nodes = [node["Resources"] for node in _live_nodes()]
    # The margin is for fractions: 1 / 0.1 should be ten.
    room = sum(min(int(node.get(kind, 0) / each + 1e-9) for kind, each in bundle.items()) for node in nodes)
    if room < workers:
        cause = _shortfall(bundle, workers, ray.cluster_resources(), "in all") or (
            f"a worker must fit on one node, and Ray's nodes hold {room} of the {workers}"
        )
    else:
        # Spread out, so that a node takes few workers with it.
        group: PlacementGroup = ray.util.placement_group([dict(bundle)] * workers, strategy="SPREAD")
        if group.wait(_RESERVE_SECONDS):
            return group
        ray.util.remove_placement_group(group)
        cause = _shortfall(bundle, workers, ray.available_resources(), "free") or (
            "a worker must fit on one node, and what is free is scattered"
        )
    each = ", ".join(_amount(kind, each) for kind, each in bundle.items())
    raise exhausted(f"Ray cannot reserve {workers} x ({each}): {cause}; ask for less, or add nodes")


def _shortfall(bundle: Resources, workers: int, supply: Resources, state: str) -> str:
    return ", and ".join(
        f"it has {_amount(kind, supply.get(kind, 0))} {state}, {_amount(kind, missing)} short"
        for kind, each in bundle.items()
        if (missing := round(workers * each - supply.get(kind, 0), 4)) > 0
    )


def _amount(kind: str, amount: float) -> str:
    return f"{amount / (1 << 20):,.0f} MiB" if kind == "memory" else f"{amount:g} {kind}"
